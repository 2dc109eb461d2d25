"""`--opencv-threads`: how many threads OpenCV uses, in the script and in each of its loaders' workers."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.loader import can_switch
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "It also holds for OpenCV's work outside the loader."


class OpenCvThreads:
    """A forked worker inherits the number, and a spawned one makes this anew."""

    def __init__(self, script: FollowedScript) -> None:
        patches.on_import("cv2", lambda cv2: cv2.setNumThreads(script.config.opencv_threads))

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if not (cv2 := sys.modules.get("cv2")):
            yield "--opencv-threads changed nothing: the script's own process does not import cv2."
        elif (found := cv2.getNumThreads()) != max(1, config.opencv_threads or 0):
            yield f"The script overrides --opencv-threads {config.opencv_threads} with its own {found}."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        editor.at_start("cv2", [f"cv2.setNumThreads({config.opencv_threads})"])
        editor.catch(CATCH)


def shows(config: Config, facts: Facts) -> bool:
    return "cv2" in sys.modules and sys.modules["cv2"].getNumThreads() == max(1, config.opencv_threads or 0)


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    before = (cv2 := sys.modules["cv2"]).getNumThreads()
    cv2.setNumThreads(config.opencv_threads)
    with running.loaders.changed():
        yield
    cv2.setNumThreads(before)


def _can_switch(config: Config, running: Running) -> bool:
    """A spawned worker would go by the config that the trial was started with."""
    contexts = (loader.multiprocessing_context or multiprocessing for _, loader in running.loaders.epochs())
    is_forked = all(each.get_start_method() == "fork" for each in contexts)
    return "cv2" in sys.modules and config.opencv_threads is not None and is_forked and can_switch(config, running)


SETTING = TorchSetting(shows=shows, in_script=OpenCvThreads, switch=switch, can_switch=_can_switch)
