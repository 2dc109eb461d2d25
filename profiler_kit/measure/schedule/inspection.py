"""Once a trial's timing is over: trace it, and read back what ran. A failure here costs no timing."""

import math
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path

from profiler_kit.analysis.summary import ENERGY_MIN_WINDOW_S, blocks_of, summarize
from profiler_kit.core import messages as m
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import WHOLE_STEP, Measurement, Observation
from profiler_kit.measure.schedule import samples, turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.trials import LiveTrial
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site, Worker
from profiler_kit.storage import store

INSPECTIONS = frozenset({"power", "estimate", "trace", "memory", "read_back"})


def inspect(
    live: LiveTrial, wanted: Set[str], block_s: float, site: Site, run_folder: Path, show: Callable[[str], None]
) -> None:
    """`block_s` is how long a block is while the power is read."""
    job, measurement, worker = live.job, live.job.measurement, live.worker
    last = blocks_of(measurement)[-1]
    shared_a_gpu = live.trial.took_turns and last.gpu and not live.has_ended
    if "power" in wanted and shared_a_gpu and job.plan.time_s >= ENERGY_MIN_WINDOW_S:
        with _attempt(job, "power"):
            blocks, count = measurement.solo_blocks, min(math.ceil(1000 * block_s / live.step_ms), turns.MAX_STEPS)
            while not blocks or blocks[-1].ended_at - blocks[0].ended_at < ENERGY_MIN_WINDOW_S:
                blocks.append(worker.ask(m.Time(count), m.Timed).block)
    if "estimate" in wanted and WHOLE_STEP in last.phase_ms:
        show(f"estimating the phases of {measurement.label}")
        with _attempt(job, "estimate"):
            measurement.phase_estimate = worker.ask(m.EstimatePhases(), m.Estimated).estimate
    # Before the read-back, whose eager pass would disturb a compiled model's state.
    if "trace" in wanted:
        show(f"tracing {measurement.label}")
        with _attempt(job, "trace"):
            path = str(run_folder / measurement.folder / store.TRACE_FILE)
            request = m.Trace(path, job.plan.trace_steps, job.plan.with_stack, summarize(measurement).typical_ms)
            samples.add_trace(measurement, path, _trace(live, site, request))
    if "read_back" not in wanted:
        worker.close()
        return
    show(f"reading back {measurement.label}")
    if "memory" in wanted:
        with _attempt(job, "memory"):
            read = worker.ask(m.ReadMemory(), m.MemoryRead)
            measurement.tensor_memory = read.memory
            _note_unavailable(measurement, "tensor_memory", read.why_incomplete)
    with _attempt(job, "read_back"):
        effects = worker.ask(m.ReadBack(), m.Effects)
        measurement.facts |= effects.facts
        measurement.environment = measurement.environment | effects.environment
        measurement.observations += effects.observations
        effects = _count_flops(worker) if effects.counts_apart else effects
        measurement.flops_per_step, measurement.flops_left_out = effects.flops_per_step, effects.flops_left_out
        _note_unavailable(measurement, "mfu", effects.why_no_flops)
    worker.close()


def count_more_steps(live: LiveTrial) -> None:
    """Of a script whose steps differ. Without these counts it has no FLOPs, and says why."""
    if not live.needs_counts:
        return
    try:
        if not live.has_ended:
            live.job.counted = live.worker.ask(m.CountFlops(), m.Counted).work
    except WorkerFailed:
        live.has_ended = True
    samples.add_work(live.job.measurement, live.job.counted)
    samples.count_work(live.job.measurement)


def _count_flops(worker: Worker) -> m.Effects:
    try:
        return worker.ask(m.CountFlops(), m.Effects)
    except WorkerFailed:
        return m.Effects(Facts(), [], why_no_flops="Its FLOPs are counted in a static program, and the step has none.")


def _note_unavailable(measurement: Measurement, figure: str, why: str | None) -> None:
    if why:
        measurement.unavailable = measurement.unavailable | {figure: why}


def _trace(live: LiveTrial, site: Site, request: m.Trace) -> m.Traced:
    try:
        if not live.has_ended:
            return live.worker.ask(request, m.Traced)
    except WorkerFailed as error:
        if error.failure.ended_after is None:
            raise
    live.worker.close()
    with live.job.worker(site) as worker:  # The script had too few steps left.
        worker.ask(live.job.start(2), m.Started)
        return worker.ask(request, m.Traced)


@contextmanager
def _attempt(job: Job, inspection: str) -> Iterator[None]:
    try:
        yield
    except (WorkerFailed, ProfkitError, OSError) as error:
        job.measurement.observations.append(Observation("not_inspected", inspection, str(error)))
