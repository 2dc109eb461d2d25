"""Let a round's trials run on after their timed steps, to see what a script does later."""

import itertools
import math
import time
from collections.abc import Callable
from typing import cast

from profiler_kit.analysis import coverage
from profiler_kit.analysis.summary import summarize
from profiler_kit.core import messages as m
from profiler_kit.core.measurement import Observation
from profiler_kit.measure.policies.long_trial import LongTrial
from profiler_kit.measure.schedule import turns
from profiler_kit.measure.schedule.trials import LiveTrial, Trials
from profiler_kit.measure.workers.processes import LocalWorker, WorkerFailed

TURN_S = 0.2
LEAST_TURNS = 8


class LongTrials:
    """Those of one round. They end at the same step, whether they take turns or run one after the other."""

    def __init__(self, planned: LongTrial) -> None:
        self._planned = planned

    def run_on(self, trials: Trials, show: Callable[..., None]) -> None:
        planned, live = self._planned, [each for each in trials.live if each.trial.blocks]
        if not live or any(each.has_ended or each.job.failed for each in live):
            return
        on_gpu = any(each.job.on_gpu for each in live)
        turn_s = min(turns.GPU_SCRIPT_TURN_S if on_gpu else TURN_S, planned.seconds / LEAST_TURNS)
        size = max(turns.MIN_STEPS if on_gpu else 1, round(1000 * turn_s / planned.step_ms))
        size = max(size, turns.steps_for_the_fastest([each.step_ms for each in live]))
        if earlier := [block for trial in live[0].job.measurement.trials for block in trial.later]:
            # Validation is known only by its block, and must show in the same place in both long trials.
            size = max(block.lead_steps + block.steps for block in earlier)
        pace_ms = sum(summarize(each.job.measurement).typical_ms or each.step_ms for each in live)
        allowed_s, started = planned.seconds * pace_ms / planned.step_ms, time.monotonic()
        reached = {each: coverage.last_step(each.trial, later=False) for each in live}
        for cycle in itertools.count():
            share, end = (time.monotonic() - started) / allowed_s, min(reached.values())
            if planned.is_over(end, share):
                break
            show("running on", share)
            # Turns end at the same steps in all trials, so that their blocks can be held against each other.
            end = min(planned.last_step, (end // size + 1) * size)
            went_well = []
            for each in turns.order([each for each in live if reached[each] < end], cycle):
                trials.pause()
                lead = int(on_gpu and end - reached[each] > 1)
                went_well.append(self._turn(each, m.Time(end - reached[each] - lead, lead, is_later=True)))
                reached[each] = end
            if not all(went_well):
                break
        self._planned = planned._replace(last_step=end)

    def _turn(self, live: LiveTrial, request: m.Time) -> bool:
        """Whether the trial can go on. A failure here costs no timing."""
        limit_s = self._planned.patience_s + request.steps * live.step_ms / 1000
        started, worker = time.monotonic(), cast(LocalWorker, live.worker)  # A script never runs on a cluster.
        worker.end_within(limit_s)
        try:
            timed = worker.ask(request, m.Timed)
            live.trial.later.append(timed.block)
            if live.sampler:
                live.sampler.add(timed.spans)
            return True
        except WorkerFailed as error:
            live.has_ended = True
            if error.failure.status == "timeout":
                live.trial.unfinished_s = time.monotonic() - started
            elif error.failure.ended_after is None:
                said = f"after step {coverage.last_step(live.trial, later=True):,} it failed. {error}"
                live.job.measurement.observations.append(Observation("not_inspected", "later_steps", said))
            return False
        finally:
            worker.end_within(math.inf)
