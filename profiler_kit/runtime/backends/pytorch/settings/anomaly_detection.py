"""`--anomaly-detection off`: keep a script from switching autograd's anomaly detection on."""

from collections.abc import Iterator
from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.mistakes import anomaly
from profiler_kit.runtime.backends.pytorch.mistakes.switched_on import on_switching_on
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import ScriptRecipe
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.faults import Function

NAME = "anomaly_detection"
CATCH = "A NaN in backward will then raise no error."
FIRST_STEPS = 2


class WithoutAnomalyDetection:
    def __init__(self, script: FollowedScript) -> None:
        self._script = script
        patches.patch(anomaly.SETTER, _stay_off)
        on_switching_on(anomaly.SETTER, torch.is_anomaly_enabled, self._note)

    def _note(self, by_library: bool) -> None:
        script = self._script
        if script.steps.loop.steps_seen < FIRST_STEPS or NAME not in script.taken_out:
            script.take_out(NAME, anomaly.switched_on_at(by_library))

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if torch.is_anomaly_enabled():
            yield "--anomaly-detection off was asked for, but the script switches it on in a way that profkit missed."
        elif NAME not in self._script.taken_out:
            yield "--anomaly-detection off changed nothing: the script's first steps do not use anomaly detection."

    def write(self, config: Config, recipe: ScriptRecipe) -> None:
        recipe.take_out("anomaly detection", self._script.taken_out[NAME], CATCH)


def _stay_off(original: Function, mode: Any, *args: Any, **kwargs: Any) -> None:
    original(False, *args, **kwargs)


SETTING = TorchSetting(in_script=WithoutAnomalyDetection)
