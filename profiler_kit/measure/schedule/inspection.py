"""Once a trial's timing is over: trace it, and read back what ran. A failure here costs no timing."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from profiler_kit.analysis.summary import ENERGY_MIN_WINDOW_S, blocks_of, summarize
from profiler_kit.core import messages as m
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import WHOLE_STEP, Measurement, Observation
from profiler_kit.measure.schedule import samples, turns
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.trials import LiveTrial, show_stage
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site, Worker
from profiler_kit.storage import store


def inspect(live: LiveTrial, site: Site, run_folder: Path, round_: int | None) -> None:
    job, measurement, worker = live.job, live.job.measurement, live.worker
    last = blocks_of(measurement)[-1]
    if live.trial.took_turns and last.gpu and not live.has_ended and job.plan.time_s >= ENERGY_MIN_WINDOW_S:
        with _attempt(job, "power"):
            block_s = turns.GPU_SCRIPT_TURN_S if job.config.script else turns.SOLO_BLOCK_S
            blocks, count = measurement.solo_blocks, min(math.ceil(1000 * block_s / live.step_ms), turns.MAX_STEPS)
            while not blocks or blocks[-1].ended_at - blocks[0].ended_at < ENERGY_MIN_WINDOW_S:
                blocks.append(worker.ask(m.Time(count), m.Timed).block)
    if WHOLE_STEP in last.phase_ms and not job.config.script:
        show_stage(round_, f"estimating the phases of {measurement.label}")
        with _attempt(job, "estimate"):
            measurement.phase_estimate = worker.ask(m.EstimatePhases(), m.Estimated).estimate
    # Before the read-back, whose eager pass would disturb a compiled model's state.
    if job.plan.trace:
        show_stage(round_, f"tracing {measurement.label}")
        with _attempt(job, "trace"):
            path = str(run_folder / measurement.folder / store.TRACE_FILE)
            request = m.Trace(path, job.plan.trace_steps, job.plan.with_stack, summarize(measurement).typical_ms)
            samples.add_trace(measurement, path, _trace(live, site, request))
    if job.config.script:  # It has verified its settings during its warm-up.
        worker.close()
        return
    show_stage(round_, f"reading back {measurement.label}")
    if job.reads_memory:
        with _attempt(job, "memory"):
            read = worker.ask(m.ReadMemory(), m.MemoryRead)
            measurement.tensor_memory = read.memory
            _note_unavailable(measurement, "tensor_memory", read.why_incomplete)
    with _attempt(job, "read_back"):
        effects = worker.ask(m.ReadBack(), m.Effects)
        measurement.applied = measurement.applied | effects.applied
        measurement.environment = measurement.environment | effects.environment
        measurement.observations += effects.observations
        effects = _count_flops(worker) if effects.counts_apart else effects
        measurement.flops_per_step, measurement.flops_left_out = effects.flops_per_step, effects.flops_left_out
        _note_unavailable(measurement, "mfu", effects.why_no_flops)
    worker.close()


def _count_flops(worker: Worker) -> m.Effects:
    try:
        return worker.ask(m.CountFlops(), m.Effects)
    except WorkerFailed:
        return m.Effects({}, [], why_no_flops="Its FLOPs are counted in a static program, and the step has none.")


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
        worker.ask(live.job.start(2), m.Began)
        return worker.ask(request, m.Traced)


@contextmanager
def _attempt(job: Job, inspection: str) -> Iterator[None]:
    try:
        yield
    except (WorkerFailed, ProfkitError, OSError) as error:
        job.measurement.observations.append(Observation("not_inspected", inspection, str(error)))
