"""Follow a Python below the user's command, watched or as a trial. If it takes a step, it reports in as a rank."""

import atexit
import os
import sys
import threading
import traceback
from contextlib import suppress
from threading import get_ident
from typing import Any

import psutil

from profiler_kit.core import launch_env, messages as m
from profiler_kit.core.config import given_to_script
from profiler_kit.core.errors import ProfkitError, Unsupported
from profiler_kit.core.lines import allow_sampling
from profiler_kit.core.measurement import DATA, WHOLE_STEP
from profiler_kit.core.paths import PID_VARIABLE
from profiler_kit.core.provenance import imported_modules
from profiler_kit.runtime import entropy, faults
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.drivers import this_process
from profiler_kit.runtime.drivers.checkpoints import follow_checkpoints
from profiler_kit.runtime.drivers.jax_pacer import JaxPacer
from profiler_kit.runtime.drivers.named import NamedFunctions
from profiler_kit.runtime.drivers.outbox import Outbox
from profiler_kit.runtime.drivers.queues import follow_queues
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.drivers.trial import TrialLoop
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import all_or_nothing, patch
from profiler_kit.runtime.worker.isolation import check_isolation


class Enough(SystemExit):
    """Ends the script as `sys.exit()` would, so that its own clean-up runs."""


class ScriptFollower:
    def __init__(self, address: str) -> None:
        self._outbox = outbox = Outbox(address)
        self._request = request = outbox.request
        plan = request.plan
        self._loop = (
            TrialLoop(request, outbox) if request.source else UserLoop(plan, request.trace, outbox.send, self._stop)
        )
        if request.sampling:
            entropy.install((request.config.seed, os.environ.get("RANK")))
        faults.report_to(self._loop.give_up)
        self._steps = steps = StepFinder(self._loop)
        steps.marked, steps.inference = bool(plan.step_fn), request.config.inference
        # Another thread may be the first to import a framework.
        steps.main = steps.thread = threading.main_thread().ident or get_ident()
        allow_sampling(int(os.environ.get(PID_VARIABLE, outbox.profkit_pid)))
        follow_queues(steps)
        self._loop.check, self._loop.on_join = self._check, self._join
        self._torch: Any = None
        self._is_fork = self._is_helper = self._stopping = self._has_finished = self._in_step = False
        self._follows_checkpoints, self._jax = False, JaxPacer()
        self._obstacle: str | None = None
        os.register_at_fork(after_in_child=self._after_fork)
        atexit.register(self.finish)
        named = dict.fromkeys(plan.data_fn, self._as_data) | ({plan.step_fn: self._as_step} if plan.step_fn else {})
        self._named = NamedFunctions(named)

    def follow(self, module: Any) -> None:
        """A framework that has just been imported."""
        install = {"torch": self._hook_torch, "keras": self._hook_keras, "paddle": self._hook_paddle}[module.__name__]
        try:
            if not self._is_helper:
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
        from profiler_kit.runtime.backends.pytorch.hooks.install import before_loader_worker, follow

        self._torch = follow(self._steps, self._request)
        faults.guarded(before_loader_worker)(self._leave)  # One whose dataset runs a model would pass for a rank.
        if self._named.missing:
            faults.guarded(self._torch.models.listen)(self._named)

    def _join(self, joined: m.Joined) -> None:
        if not (self._request.source or self._follows_checkpoints):
            self._follows_checkpoints = True
            follow_checkpoints(self._loop)
        if self._is_fork and (util := sys.modules.get("multiprocessing.util")):
            util.Finalize(None, self.finish, exitpriority=100)  # Its children end without running `atexit`.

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
        if self._is_helper or self._obstacle:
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
        self._jax.before_step()
        self._in_step = True
        try:
            result = original(*args, **kwargs)
        finally:
            self._in_step = False
        self._jax.after_step(result)
        if not loop.steps_seen and not steps.furthest:
            from profiler_kit.runtime.drivers.observers import observer_of_imports

            loop.observer.close()
            loop.observe(observer_of_imports())
        if steps.wants_inputs and not steps.furthest:
            steps.inputs(next(iter(first_shape([each for each in args if first_shape(each)])), None), 0)
        steps.end_step()
        loop.between_steps()
        return result

    def _check(self, started: m.Started) -> None:
        """What holds for every framework: each setting took effect, and each named function was found."""
        config, found = self._request.config, {each.subject for each in started.observations}

        def no_effect(setting: str, reason: str) -> None:
            if setting not in found:
                started.observations.append(checks.no_effect(setting, reason))

        checks.allocator(config, started)
        if self._request.source:
            check_isolation(self._request.source)
            started.modules = imported_modules()
        for name in self._named.give_up():
            started.remarks.append(f"The first steps called no function named {name}, so --data-fn changed nothing.")
        for name in self._named.generators:
            started.remarks.append(
                f"{name} is a generator, which --data-fn cannot time. Name a function that it calls."
            )
        if (framework := started.settings.framework) != "torch":
            for name in given_to_script(config):
                flag = f"--{name.replace('_', '-')}"
                no_effect(name, f"{flag} is for a torch script, and this one's framework is {framework}. Use --arg.")
        if config.threads and (threads := started.settings.threads) not in (None, config.threads):
            no_effect("threads", f"The script overrides --threads {config.threads} with its own {threads}.")
        for name, value in config.env.items():
            if os.environ.get(name) != value and name not in ("PYTHONPATH", "PATH"):
                no_effect(f"env.{name}", f"The script overrides --env {name} with a value of its own.")
        if self._request.source and self._request.source.torchrun and started.world_size < config.ranks:
            no_effect("ranks", "The ranks joined no process group, so each trained alone.")

    def _stop(self) -> None:
        if self._loop.untrained_since and self._outbox.is_left_out():
            return  # It may be serving a model to the process that trains.
        if not self._stopping:
            self._stopping = True
            self.finish()
            faults.guarded(self._end_shells)()
            raise Enough(0)
        for stream in (sys.stdout, sys.stderr):  # The script caught it, and trains on.
            with suppress(Exception):
                stream.flush()
        os._exit(0)

    def _end_shells(self) -> None:
        """Their next lines would take the training for complete, and might publish its checkpoint."""
        if shells := this_process.shells_below(self._outbox.profkit_pid):
            self._loop.tell(m.ShellsEnded())
            self._outbox.flush()
        for shell in shells:
            with suppress(psutil.Error):
                shell.terminate()

    def _after_fork(self) -> None:
        """A child may become a rank, unless it is a loader's, another thread's, or its parent trains already."""
        self._is_fork = True
        self._outbox.after_fork()
        if get_ident() != self._steps.thread or self._steps.furthest == "backward" or self._loop.steps_seen:
            self._leave()

    def _leave(self) -> None:
        self._is_helper = True
        self._steps.main = self._steps.thread = None
        self._named.give_up()
        if self._torch:
            self._torch.switch_off()

    def finish(self) -> None:
        if not (self._is_helper or self._has_finished):
            self._has_finished = True
            faults.guarded(self._report_end)()
            self._outbox.flush()

    def _report_end(self) -> None:
        self._named.pause()
        loop, error = self._loop, getattr(sys, "last_value", None)
        if error and not loop.watched and not (self._request.sampling and loop.steps_seen):
            loop.tell(self._explain(error))
            return
        self._steps.finish()
        if error and (failure := self._explain(error)).status == "out_of_memory":
            loop.remark(failure.message)
        if not loop.steps_seen:
            if self._obstacle or not loop.has_stopped:
                progress, reason = self._why_no_step()
                loop.tell(m.NoStep(reason, progress, bool(loop.untrained_since) and self._steps.furthest == "forward"))
        elif not loop.watched:
            loop.tell(
                m.Failed("error", f"The script ended after {loop.steps_seen} step(s).", ended_after=loop.steps_seen)
            )
        elif self._obstacle:
            loop.remark(self._obstacle)

    def _explain(self, error: BaseException) -> m.Failed:
        if self._torch:
            from profiler_kit.runtime.backends.pytorch.failures import explain

            if known := explain(error, self._request.config):
                return m.Failed(*known)
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        if isinstance(error, EOFError) and frames and "input" in frames[-1].f_code.co_names:
            return m.Failed("error", "The script asks for input, and a trial has none. Give the answer as an option.")
        # An error from another process starts with an empty line, and ends with its cause.
        first, *rest = str(error).rstrip().split("\n")
        said = f"{type(error).__name__}: {first or ''.join(rest[-1:])}".strip()[:500]
        hint = None
        if "Permission denied" in f"{error}" and not self._request.plan.allow_writes:
            hint = "A trial may not change your files, and profkit cannot redirect this write. See --allow-writes."
        return m.Failed("error", f"The script raised {said.encode(errors='replace').decode()}", hint=hint)

    def _why_no_step(self) -> tuple[int, str]:
        """After how near this process came to a step."""
        marks = "Put one step into a function and name it with --step-fn, or mark the steps with profiler_kit.Profiler."
        if self._obstacle:
            return 6, self._obstacle
        if (name := self._request.plan.step_fn) and name in (*self._named.missing, *self._named.generators):
            return 5, f"It called no function named {name}. Check --step-fn, which also takes Class.method."
        if self._steps.furthest == "backward":
            return 4, f"It ran backward, but no optimizer took a step and no weight was seen to change. {marks}"
        if self._steps.furthest:
            return 3, "It ran a model but trained none. To time its forward passes, add --inference."
        if "keras" in sys.modules or "tensorflow" in sys.modules:
            return 2, f"It did not call Keras 3's fit. {marks}"
        if self._torch or "paddle" in sys.modules:
            return 1, "No model ran in the main thread of any of its processes."
        return 0, launch_env.NO_FRAMEWORK
