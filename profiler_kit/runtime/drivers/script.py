"""The first thing that runs in a watched script's process. It waits for a framework to be imported."""

import atexit
import ctypes
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from wrapt import register_post_import_hook

from profiler_kit.core import messages as m
from profiler_kit.core.errors import ProfkitError
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.patching import patch

_PR_SET_PDEATHSIG = 1


class Enough(SystemExit):
    """Ends the script as `sys.exit()` would, so that its own clean-up runs."""


def begin(descriptor: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    Script(socket.socket(fileno=descriptor))


class Script:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, request = channel, cast(m.Watch, m.receive(channel))
        self._channel.set_inheritable(False)
        self._loop = UserLoop(request.plan, request.trace, partial(m.send, self._channel), self._stop)
        self._torch: Any = None
        self._forked = self._stopping = False
        self._obstacle: str | None = None
        register_post_import_hook(partial(self._hook, self._hook_torch), "torch")
        register_post_import_hook(partial(self._hook, self._hook_keras), "keras")
        os.register_at_fork(after_in_child=self._leave)
        atexit.register(self._finish)

    def _hook(self, install: Callable[[Any], None], module: Any) -> None:
        try:
            if not self._forked:
                install(module)
        except Exception as error:
            self._obstacle = f"profkit could not follow {module.__name__}: {type(error).__name__}: {error}"

    def _hook_torch(self, torch: Any) -> None:
        from profiler_kit.runtime.backends.pytorch.hooks import TorchHooks

        self._torch = TorchHooks(self._loop)

    def _hook_keras(self, keras: Any) -> None:
        patch(keras.Model, "fit", self._fit)

    def _fit(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        from profiler_kit.runtime.backends.keras3.fit import FitCallback, check_backend, with_callback

        try:
            check_backend()
        except ProfkitError as error:
            self._obstacle = str(error)
        if self._forked or self._obstacle:
            return original(model, *args, **kwargs)
        callback = FitCallback(lambda: self._loop, lambda error: None)
        args, kwargs = with_callback(callback, original, model, args, kwargs)
        if self._torch:
            self._torch.switch_off()
        try:
            return original(*args, **kwargs)
        finally:
            callback.detach()
            self._loop.recorder.stop_tracing()

    def _stop(self) -> None:
        self._finish()
        if not self._stopping:
            self._stopping = True
            raise Enough(0)
        for stream in (sys.stdout, sys.stderr):  # The script caught it, and trains on.
            with suppress(Exception):
                stream.flush()
        os._exit(0)

    def _leave(self) -> None:
        self._forked = True
        self._channel.close()
        if self._torch:
            self._torch.switch_off()

    def _finish(self) -> None:
        if self._forked or self._stopping:
            return
        self._loop.finish()
        if not self._loop.steps_seen:
            self._loop.remark(self._obstacle or self._why_no_step())

    def _why_no_step(self) -> str:
        marks = "Mark the steps with profiler_kit.Profiler."
        if self._torch and self._torch.steps.furthest == "backward":
            return f"It ran backward, but no torch.optim optimizer took a step outside of that. {marks}"
        if self._torch and self._torch.steps.furthest:
            return "It ran a model but trained none. For inference, use `profkit run --inference`."
        if "keras" in sys.modules or "tensorflow" in sys.modules:
            return f"It did not call Keras 3's fit. {marks}"
        if "paddle" in sys.modules or "jax" in sys.modules:
            return f"Steps are found by themselves only in torch and Keras. {marks}"
        if self._torch:
            return (
                "No model ran in its main thread. If it starts processes of its own, launch it as "
                "`torchrun ... -m profiler_kit watch SCRIPT` instead."
            )
        return "It imported neither torch nor Keras."
