"""Record a loop that the user's code drives. The recorder runs only between its steps."""

import math
import os
import statistics
from collections import deque
from collections.abc import Callable
from copy import copy
from functools import partial
from time import monotonic, perf_counter_ns
from types import CodeType
from typing import Any

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.core.measurement import LiveMemory, WarmUp
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.clock import OURS
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers import this_process
from profiler_kit.runtime.drivers.inputs import StepInputs
from profiler_kit.runtime.drivers.ledger import Ledger
from profiler_kit.runtime.drivers.loop_trace import LoopTrace
from profiler_kit.runtime.drivers.observer import Observer
from profiler_kit.runtime.drivers.work import LoopWork
from profiler_kit.runtime.recorder import Recorder, Stage, Step

WARM_UP_STEPS = 5
LONGEST_LEFT_OUT = 50
RANKS_COUNT_AFTER = 100
"""Timed steps. A rank that counts a step holds up the others, in a step that they time."""

MAX_BLOCK_STEPS, MAX_BLOCK_NS = 250, 10**9
PATIENCE_S, WARN_AFTER_S = 60.0, 5.0
"""A script that has only run its model may yet train it. Where it would be ended first, it is given this long."""


class UserLoop:
    watched = True
    """Whether it is real training, which must not be held up."""

    def __init__(
        self,
        plan: Plan,
        trace: m.Trace | None,
        send: Callable[[m.Message], None],
        stop: Callable[[], None] | None = None,
    ) -> None:
        """`stop` is called once `plan.steps` are timed."""
        self._plan, self._request, self._send, self._stop = plan, trace, send, stop
        self.recorder = Recorder(self._pass_on, watched=self.watched)
        self.clock, self.observer = self.recorder.clock, Observer()
        self.ledger, self._inspecting = Ledger(), False
        self.clock.on_skip, self.recorder.before_release = self.ledger.add_skipped, self.ledger.settle
        self.code: set[CodeType] = set()
        """The functions that hold the loop, as opposed to those that it calls."""

        self.check: Callable[[m.Started], None] = lambda started: None
        self.loader = Loader()
        self.batch_size: int | None = None
        self.on_join: Callable[[m.Joined], None] = lambda joined: None
        self._in_lockstep = False
        """Ranks that stopped at different steps would leave each other waiting."""

        self._graphs = self._alive_at_ns = 0
        self._finished = self._released = False
        self.has_stopped = False
        """Whether a fault has ended the measuring."""

        self.updates_skipped = 0
        self.latest_step, self.inputs = Step([]), StepInputs()
        self.recorder.loader_memory.step = lambda: self.steps_seen
        if self.watched:
            self.recorder.read_live = self._live_memory
        self._start()

    def _start(self) -> None:
        self._steps: list[Step] = []
        self.steps_seen = self._timed = self._sent_steps = 0
        self._sent_ms = 0.0
        self._latest_samples: deque[float] = deque(maxlen=9)
        self.due = self._enough = self._has_joined = False
        self.trace = LoopTrace(self._plan, self._request, self.recorder, self.remark, lambda: self._finished)
        self.work = LoopWork(self)
        self.recorder.add_work = self.work.add_block
        self.untrained_since: float | None = None
        """When the loop began to look like inference, unless the user said that it is."""

        self._warns_of_waiting = True
        self._stages = self._all_stages()
        self._wanted, self._deadline_ns = next(self._stages), math.inf

    @property
    def is_finished(self) -> bool:
        return self._finished

    def restart(self) -> None:
        """Forget the steps so far."""
        if self.has_stopped:
            return
        self._stages.close()
        self.recorder.send_finished(wait=True)
        self.recorder.traced = False
        self.clock.skip()
        self.ledger.forget_steps()
        self.tell(m.Restart())
        self._start()

    def only_ran_models(self) -> bool:
        """A model has run several times with nothing to train it. Gives whether to time that as inference."""
        self.untrained_since = self.untrained_since or monotonic()
        return True

    def _may_yet_train(self) -> bool:
        if self.untrained_since is None:
            return False
        waited_s, patience_s = monotonic() - self.untrained_since, self._plan.timeout_s or PATIENCE_S
        if waited_s > WARN_AFTER_S and self._warns_of_waiting:
            self._warns_of_waiting = False
            said = f"Unless it trains within {patience_s:g} s (--timeout), that is timed. --inference saves this wait."
            self.tell(m.Warn(f"So far the script has only run its model. {said}"))
        return waited_s < patience_s

    def observe(self, observer: Observer) -> None:
        self.observer, self._graphs = observer, observer.graphs()

    def note_loop_code(self) -> None:
        """Call it from a hook that the loop itself sets off."""
        self.code.update(frame.f_code for frame in functions.frames())
        self._note_loop_lines()

    def _note_loop_lines(self) -> None:
        """Those that are on the stack wherever the loop has called us from."""
        lines, known = {(x.f_code.co_filename, x.f_lineno) for x in functions.frames()}, self.recorder.loop_lines
        self.recorder.loop_lines = {each for each in lines if functions.is_users(each[0])} & (
            lines if known is None else known
        )

    def end_step(self, samples: float, skipped: Any = False, tokens: int = 0) -> None:
        """`samples` is NaN where a batch did not show its size."""
        if self.has_stopped:
            self.steps_seen += 1
            self._discard_step()
            return
        readings, graphs = self.clock.cut(), self.observer.graphs()
        self.steps_seen += 1
        self.latest_step = Step(
            readings, skipped, samples, graphs - self._graphs, tokens, self.inputs.cut(), self.steps_seen
        )
        self._steps.append(self.latest_step)
        self._graphs = graphs
        self.due = len(self._steps) >= self._wanted or readings[-1][1] > self._deadline_ns

    def between_steps(self) -> None:
        """Do what is due, off the clock. Call it where a profiler can start and the loop can end."""
        if not self.due or self.recorder.device.is_capturing():
            return
        if self.has_stopped:
            self._release()
            return
        previous, self.due = self.clock.phase, False
        self.clock.mark(OURS)
        self._advance()
        self.report(previous)
        self.clock.mark(previous)
        if self._enough and self._stop and not self._may_yet_train():
            self._stop()

    def validated(self) -> None:
        """The loop has spent time on validation: what that compiled is no step's."""
        self._graphs = self.observer.graphs()
        self.observer.discard_flop_count()
        self.inputs.validated()
        self.observer.validated()
        self.recorder.stop_tracing()
        self.alive()

    def alive(self) -> None:
        if (now := perf_counter_ns()) > self._alive_at_ns and self.steps_seen:
            self._alive_at_ns = now + MAX_BLOCK_NS
            self.tell(m.Alive())
            self.report()

    def report(self, phase: str | None = None, *, has_ended: bool = False) -> None:
        """Send the account so far, for the case that the script is killed. `phase` is the one that comes next."""
        if self.watched and not self.recorder.device.is_capturing():
            with faults.ignored():
                latest = self.clock.so_far(phase or self.clock.phase)
                if spent := self.ledger.spent(self._steps, latest, has_ended=has_ended or self.has_stopped):
                    self._send(m.TimeSpent(spent))

    def remark(self, text: str) -> None:
        self.tell(m.Remark(text))

    def fail(self, message: str) -> None:
        """Nothing can be measured. Real training goes on all the same."""

    def finish(self) -> None:
        if self._finished:
            return
        self._finished = True
        with faults.ignored():
            self.clock.skip()
            self.clock.rename(OURS)
        self.recorder.reads_memory = not self.recorder.latest  # What the script did after its loop is no step's.
        if self._steps and not self.has_stopped:
            self._advance()
        self._stages.close()
        self.recorder.stop_tracing()
        self.observer.close()
        with faults.ignored():  # After a device error, the last events are never reached.
            self.recorder.send_finished(wait=True)
            if self.watched and self.steps_seen:
                memory = self.recorder.telemetry.memory()
                self.tell(m.Ended(self.loader, memory, self.updates_skipped, facts=self.observer.later_facts()))
        if self._plan.trace and self._timed and not self.recorder.traced:
            self.tell(m.Untraced(self.trace.why_missing()))
        with faults.ignored():
            self.clock.skip()
        self.ledger.collections.stop()
        self.report(has_ended=True)

    def _pass_on(self, message: m.Message) -> None:
        if isinstance(message, m.Timed):
            message.facts = self.observer.later_facts()
        if isinstance(message, m.Timed) and not message.warming_up:
            self._sent_steps += message.block.steps
            self._sent_ms += sum(map(sum, message.block.phase_ms.values()))
        self._send(message)

    def tell(self, message: m.Message) -> None:
        with faults.ignored():
            self._send(message)

    def _advance(self) -> None:
        """Pass the finished steps to the current stage. It gets fewer than it wanted only if they take long."""
        steps, self._steps = self._steps, []
        self._latest_samples.extend(step.samples for step in steps[-9:] if step.samples > 0)
        try:
            if steps:
                self.ledger.add_steps(steps, inspected=self._inspecting or self.clock.on_phase is not None)
            if not self._has_joined:
                self._join()
                self._note_loop_lines()
            self._wanted = self._stages.send(steps)
        except Exception as error:  # No fault of ours may end a training run.
            if faults.is_from_signal_handler(error):
                raise
            self.give_up(error)
        self._deadline_ns = perf_counter_ns() + MAX_BLOCK_NS if self.watched else math.inf

    def give_up(self, error: Exception) -> None:
        """Stop measuring, and let the training go on. Any hook may call it, in any thread and again and again."""
        if not self.has_stopped:
            self.has_stopped, self.trace.obstacle = True, self.trace.obstacle or "measuring had stopped"
            said = f"{type(error).__name__}: {error}".encode(errors="replace").decode()
            self.tell(m.Stopped(f"profkit stopped measuring after step {self.steps_seen}: {said}"))
        self._discard_step()

    def _discard_step(self) -> None:
        del self.clock.readings[:-1]
        self.inputs.cut()
        self.clock.pinned, self.due = None, True
        with faults.ignored():
            self.alive()

    def _release(self) -> None:
        """Once measuring has stopped, end whatever would slow the training. `--steps` still ends the script."""
        self.due = False
        if not self._released:
            closers = self._stages.close, self.recorder.stop_tracing, self.observer.close
            for close in (*closers, partial(self.clock.use, Device())):
                with faults.ignored():
                    close()
            self._released = self.observer.stop_counting()
        if self._stop and self.steps_seen > (self._plan.steps or math.inf) and not self._may_yet_train():
            self._stop()

    def _all_stages(self) -> Stage[None]:
        plan, recorder, total = self._plan, self.recorder, self._plan.steps or math.inf
        started = yield from self._first_step()
        self._send(started)
        self.ledger.collections.start()
        self._inspecting = plan.warmup != 0
        warm_up = max(WARM_UP_STEPS, 1 + self.loader.read_ahead) if plan.warmup is None else plan.warmup
        yield from self._survey(started, min(1, warm_up))
        try:
            counted = yield from self.work.count_in_warm_up(started, warm_up - 1)
            self._inspecting = False
            yield from recorder.warm_up(started.warm_up.first_step_ms, warm_up - 1 - counted)
        finally:  # Also if the loop ends here.
            self._complete(started)
            self.tell(started)
        if plan.trace:
            yield from self._trace(total)
        yield from self._time_until(total)
        recorder.send_finished(wait=True)
        self.clock.use(Device())
        yield from self._idle()

    def _idle(self) -> Stage[None]:
        self._enough = self._plan.steps is not None
        while True:
            yield 2 if self._enough and self._stop else MAX_BLOCK_STEPS
            self.tell(m.Alive())

    def _first_step(self, limit_bytes: int | None = None) -> Stage[m.Started]:
        first_step_ms = yield from self.recorder.first_step()
        warm_up = WarmUp(first_step_ms=first_step_ms, steps=0, step_ms=first_step_ms)
        started = m.Started(warm_up=warm_up, facts=Facts(loader=copy(self.loader)), outer_run=this_process.mlflow_run())
        self.recorder.use(self.observer.describe(started), limit_bytes)
        started.settings.batch_size, started.gpu_ids = self.batch_size, self.recorder.device.gpu_ids
        if self.recorder.device.new_event:  # The step under way began without one.
            self.clock.skip()
            self.clock.mark(OURS)
        return started

    def _join(self) -> None:
        self._has_joined = True
        joined = m.Joined(*this_process.rank(), this_process.main_file(), self.untrained_since is not None)
        self._in_lockstep = self.trace.in_lockstep = joined.world_size > 1
        joined.trace_path = self.trace.path()
        self.on_join(joined)
        self._send(joined)

    def _survey(self, started: m.Started, count: int) -> Stage[None]:
        """The first step of the warm-up, if there is one."""
        observer = self.observer
        try:
            if count and not self._finished:
                observer.begin_survey()
            if count:
                yield from self.recorder.time(1, warming_up=True)
        finally:
            observer.end_survey(started)

    def _live_memory(self) -> LiveMemory | None:
        if self._finished:  # The loop's own variables may be gone.
            return None
        return LiveMemory(self.steps_seen, self.recorder.telemetry.live_bytes(), self.observer.kept())

    def _complete(self, started: m.Started) -> None:
        """Add the facts that are known only after the whole warm-up."""
        started.settings.batch_size, started.warm_up.skipped_updates = self.batch_size, self.updates_skipped
        started.facts |= Facts(loader=self.loader)
        started.pid = os.getpid()
        if self.recorder.latest and (block := self.recorder.latest.block).wall_s:
            started.cores_used = block.cpu_s / block.wall_s
        # The first step may have read ahead, and an epoch's last batch may be short.
        usual = list(self._latest_samples)[1:] or self._latest_samples
        started.samples_per_step = int(statistics.median_high(usual)) if usual else None
        if self.batch_size and (batches := round((started.samples_per_step or 0) / self.batch_size)) > 1:
            started.facts.accumulation = batches
        started.trained_parameters = self.observer.trained_parameters()
        self.observer.verify(started)
        self.check(started)

    def _time_until(self, total: float) -> Stage[None]:
        size = 1  # Small at first, so that a loop that dies early has still sent something.
        while self._timed < total:
            wait, interval = self._next_count() or (math.inf, 0)
            if not wait:
                yield from self._count_again(interval, total)
                size = 2  # It may take several counts.
                continue
            steps = yield from self.recorder.time(int(min(size, total - self._timed, wait)))
            size = min(2 * size, MAX_BLOCK_STEPS)
            self._timed += sum(self._in_lockstep or not (step.compilations or step.skipped is True) for step in steps)

    def _next_count(self) -> tuple[int, int] | None:
        is_early = self._in_lockstep and self._timed < RANKS_COUNT_AFTER
        return None if is_early or self._finished else self.work.next_count()

    def _count_again(self, interval: int, total: float) -> Stage[None]:
        """Count a step of another kind, and leave out the steps that this disturbs."""
        seen, self._inspecting = self.steps_seen, True
        left_out = (
            (yield from self.work.count(total - self._timed)) + self.loader.read_ahead + self.recorder.device.is_gpu
        )
        self._inspecting = False
        if interval <= LONGEST_LEFT_OUT:  # Whole intervals, so that each kind of step keeps its share.
            left_out += -left_out % interval
        if self._in_lockstep:
            left_out = int(min(left_out, total - self._timed))
        while self.steps_seen < seen + left_out:
            yield seen + left_out - self.steps_seen
        self._timed += self._in_lockstep * (self.steps_seen - seen)

    def _trace(self, total: float) -> Stage[None]:
        """Time the steps before the trace, take it, and leave out the steps that it has disturbed."""
        yield from self._time_until(self.trace.steps_before(total))
        self.recorder.send_finished(wait=True)
        seen, mean_ms = self.steps_seen, self._sent_ms / self._sent_steps if self._sent_steps else None
        is_last = self._timed >= total
        yield from self.trace.take_of_training(mean_ms, is_last=is_last, ends_script=is_last and bool(self._stop))
        left_out = 1 + self.loader.read_ahead if self.steps_seen > seen and total > self._timed else 0
        while left_out > 0:
            left_out -= len((yield left_out))
