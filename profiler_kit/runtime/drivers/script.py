"""The first thing that runs in a script's process, watched or as a trial. It waits for a framework to be imported."""

import atexit
import ctypes
import os
import random
import re
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from typing import Any, cast

from wrapt import register_post_import_hook

from profiler_kit.core import messages as m, stacks
from profiler_kit.core.config import given_to_script
from profiler_kit.core.errors import ProfkitError, Unsupported
from profiler_kit.core.measurement import DATA, WHOLE_STEP
from profiler_kit.core.provenance import imported_modules
from profiler_kit.runtime import faults
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.drivers.named import NamedFunctions
from profiler_kit.runtime.drivers.outbox import Outbox
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.drivers.trial import TrialLoop
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import all_or_nothing, patch
from profiler_kit.runtime.worker.isolation import check_isolation

_PR_SET_PDEATHSIG = 1
_TRAINS = re.compile(rb"backward|optim|\.fit\(|Trainer")


class Enough(SystemExit):
    """Ends the script as `sys.exit()` would, so that its own clean-up runs."""


def begin(descriptor: int) -> None:
    Script(socket.socket(fileno=descriptor))


class Script:
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._request = channel, cast(m.Watch, m.receive(channel))
        self._channel.set_inheritable(False)
        request, plan = self._request, self._request.plan
        self._outbox = Outbox(channel)
        if request.source:
            if sys.platform == "linux":  # A trial ends with its parent. Real training does not.
                ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            self._loop: UserLoop = TrialLoop(request, channel)
            if request.config.ranks > 1:
                stacks.dump_on_signal(int(os.environ["RANK"]))
            self._seed((request.config.seed or 0) + int(os.environ.get("RANK", "0")))
        else:
            self._loop = UserLoop(plan, request.trace, self._outbox.send, self._stop)
        faults.report_to(self._loop.give_up)
        self._steps = StepFinder(self._loop)
        self._steps.marked, self._steps.inference = bool(plan.step_fn), request.config.inference
        self._loop.check = self._check
        self._torch: Any = None
        self._forked = self._stopping = self._in_step = False
        self._obstacle: str | None = None
        for name, install in (("torch", self._hook_torch), ("keras", self._hook_keras), ("paddle", self._hook_paddle)):
            register_post_import_hook(partial(self._hook, install), name)
        os.register_at_fork(after_in_child=self._leave)
        atexit.register(self._finish)
        named = dict.fromkeys(plan.data_fn, self._as_data) | ({plan.step_fn: self._as_step} if plan.step_fn else {})
        self._named = NamedFunctions(named)

    def _seed(self, seed: int) -> None:
        seed %= 2**32
        random.seed(seed)
        register_post_import_hook(lambda numpy: numpy.random.seed(seed), "numpy")
        register_post_import_hook(lambda torch: torch.manual_seed(seed), "torch")
        register_post_import_hook(lambda paddle: paddle.seed(seed), "paddle")

    def _hook(self, install: Callable[[Any], None], module: Any) -> None:
        try:
            if not self._forked:
                with all_or_nothing():
                    install(module)
        except (ProfkitError, Unsupported) as error:  # In a setting. The script has only begun, so nothing is lost.
            hint = getattr(error, "hint", None)
            status: Any = "unsupported" if isinstance(error, Unsupported) else "error"
            self._loop.tell(m.Failed(status, getattr(error, "message", str(error)), bad_usage=bool(hint), hint=hint))
            os._exit(2)
        except Exception as error:
            if faults.is_from_signal_handler(error):
                raise
            self._obstacle = f"profkit could not follow {module.__name__}: {type(error).__name__}: {error}"
            self._loop.fail(self._obstacle)
            if module.__name__ == "torch" and (names := given_to_script(self._request.config)):
                flags = " or ".join(f"--{name.replace('_', '-')}" for name in names)
                self._loop.tell(m.Warn(f"The script trains as it is written, without {flags}."))
                self._loop.give_up(error)  # Its figures would pass for those of the settings.
            elif not self._steps.marked:
                self._loop.tell(m.Stopped(self._obstacle))

    def _hook_torch(self, torch: Any) -> None:
        from profiler_kit.runtime.backends.pytorch.hooks.install import follow

        self._torch = follow(self._steps, self._request, may_infer=self._may_infer())
        faults.guarded(self._torch.models.listen)(self._named)

    def _may_infer(self) -> bool:
        """Training may come after some evaluation. Where we would end the script before that shows, we read it."""
        if self._request.plan.step_fn:
            return False
        if self._loop.watched and not self._request.plan.steps:
            return True
        with suppress(OSError, IndexError), open(sys.argv[0], "rb") as file:
            return not _TRAINS.search(file.read())
        return False

    def _hook_paddle(self, paddle: Any) -> None:
        from profiler_kit.runtime.backends.paddlepaddle.hooks import PaddleHooks

        PaddleHooks(self._steps)

    def _hook_keras(self, keras: Any) -> None:
        if not self._steps.marked:
            patch(keras.Model, "fit", faults.observing(self._fit))

    def _fit(self, original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        from profiler_kit.runtime.backends.keras3.fit import FitCallback, check_backend, with_callback

        try:
            check_backend()
        except ProfkitError as error:
            self._obstacle = str(error)
        if self._forked or self._obstacle:
            return original(model, *args, **kwargs)
        callback = FitCallback(lambda: self._loop, lambda error: None)
        args, kwargs = with_callback(callback, model, args, kwargs)
        if self._torch:
            self._torch.switch_off()
        try:
            return original(*args, **kwargs)
        finally:
            callback.detach()
            self._loop.recorder.stop_tracing()

    def _as_data(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        steps, clock = self._steps, self._loop.clock
        if get_ident() != steps.thread:
            return original(*args, **kwargs)
        previous, steps.thread = clock.phase, None
        clock.mark(DATA)
        try:
            batch = original(*args, **kwargs)
        finally:
            steps.thread = steps.main
            clock.mark(previous)
        if not steps.furthest:  # Else the model's inputs tell.
            steps.inputs(next(iter(first_shape(batch)), None), 0)
        return batch

    def _as_step(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        steps, loop = self._steps, self._loop
        if get_ident() != steps.thread or self._in_step:
            return original(*args, **kwargs)
        if not steps.furthest:  # No hook sees into it.
            loop.clock.mark(WHOLE_STEP)
        self._in_step = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._in_step = False
        if not loop.steps_seen and not steps.furthest:
            from profiler_kit.runtime.drivers.observers import observer_of_imports

            loop.observer.close()
            loop.observe(observer_of_imports())
        if steps.wants_inputs and not steps.furthest:
            steps.inputs(next(iter(first_shape([each for each in args if first_shape(each)])), None), 0)
        steps.end_step()
        loop.between_steps()
        return result

    def _check(self, began: m.Began) -> None:
        """What holds for every framework: each setting took effect, and each named function was found."""
        config, found = self._request.config, {each.subject for each in began.observations}

        def no_effect(setting: str, reason: str) -> None:
            if setting not in found:
                began.observations.append(checks.no_effect(setting, reason))

        checks.allocator(config, began)
        if self._request.source:
            check_isolation(self._request.source)
            began.modules = imported_modules()
        for name in self._named.give_up():
            began.remarks.append(f"The first steps called no function named {name}, so --data-fn changed nothing.")
        for name in self._named.generators:
            began.remarks.append(f"{name} is a generator, which --data-fn cannot time. Name a function that it calls.")
        if (framework := began.settings.framework) != "torch":
            for name in given_to_script(config):
                flag = f"--{name.replace('_', '-')}"
                no_effect(name, f"{flag} is for a torch script, and this one's framework is {framework}. Use --arg.")
        if config.threads and (threads := began.settings.threads) not in (None, config.threads):
            no_effect("threads", f"The script overrides --threads {config.threads} with its own {threads}.")
        for name, value in config.env.items():
            if os.environ.get(name) != value and name not in ("PYTHONPATH", "PATH"):
                no_effect(f"env.{name}", f"The script overrides --env {name} with a value of its own.")
        if config.ranks > 1 and began.world_size != config.ranks:
            no_effect("ranks", "The ranks joined no process group, so each trained alone.")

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
        self._steps.main = self._steps.thread = None
        self._channel.close()
        self._named.give_up()
        if self._torch:
            self._torch.switch_off()

    def _finish(self) -> None:
        if self._forked or self._stopping:
            return
        faults.guarded(self._report_end)()
        self._outbox.flush()

    def _report_end(self) -> None:
        self._named.pause()
        error = getattr(sys, "last_value", None)
        if error and not self._loop.watched:
            self._loop.tell(self._explain(error))
            return
        self._loop.finish()
        steps = self._loop.steps_seen
        if not self._loop.watched:
            why = f"It took no step. {self._obstacle or self._why_no_step()}"
            self._loop.tell(
                m.Failed("error", f"The script ended after {steps} step(s)." if steps else why, ended_after=steps)
            )
        elif self._obstacle or not (steps or self._loop.has_stopped):
            self._loop.remark(self._obstacle or self._why_no_step())

    def _explain(self, error: BaseException) -> m.Failed:
        if self._torch:
            from profiler_kit.runtime.backends.pytorch.failures import explain

            if known := explain(error, self._request.config):
                return m.Failed(*known)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, EOFError) and frames and "input" in frames[-1].f_code.co_names:
            return m.Failed("error", "The script asks for input, and a trial has none. Give the answer as an option.")
        said = f"{type(error).__name__}: {error}".strip().partition("\n")[0][:500]
        hint = None
        if "Permission denied" in f"{error}" and not self._request.plan.allow_writes:
            hint = "A trial may not change your files, and profkit cannot redirect this write. See --allow-writes."
        return m.Failed("error", f"The script raised {said.encode(errors='replace').decode()}", hint=hint)

    def _why_no_step(self) -> str:
        marks = "Put one step into a function and name it with --step-fn, or mark the steps with profiler_kit.Profiler."
        if (name := self._request.plan.step_fn) and name in (*self._named.missing, *self._named.generators):
            return f"It called no function named {name}. Check --step-fn, which also takes Class.method."
        if self._steps.furthest == "backward":
            return f"It ran backward, but no optimizer took a step and no weight was seen to change. {marks}"
        if self._steps.furthest:
            return "It ran a model but trained none. To time its forward passes, add --inference."
        if "keras" in sys.modules or "tensorflow" in sys.modules:
            return f"It did not call Keras 3's fit. {marks}"
        if "jax" in sys.modules:
            return f"Steps are found by themselves only in torch, Keras and Paddle. {marks}"
        if self._torch or "paddle" in sys.modules:
            launch = "launch it as `torchrun ... -m profiler_kit watch SCRIPT`" if self._loop.watched else "use --ranks"
            return f"No model ran in its main thread. If it starts processes of its own, {launch} instead."
        return "It imported neither torch nor Keras."
