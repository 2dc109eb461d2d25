"""Make one measurement of those of a watched job's ranks."""

from msgspec import structs

from profiler_kit.core import messages as m, ranks
from profiler_kit.core.measurement import Measurement, Memory, Rank
from profiler_kit.measure.schedule import samples


def merged(everyone: list[m.Finished], world_size: int) -> tuple[Measurement, list[str]]:
    """With the notes that the other ranks add to the first one's."""
    first, timed = everyone[0], [each for each in everyone if each.measurement.trials]
    reasons = {each.untraced for each in everyone if each.untraced and each.untraced != first.untraced}
    notes = [f"On another rank: No trace was captured: {reason}." for reason in sorted(reasons)]
    if missing := sorted(set(range(world_size)) - {each.rank for each in timed}):
        notes.append(f"No steps came from rank {', '.join(map(str, missing))}, so there is no total throughput.")
    if not timed:
        return first.measurement, notes
    own, trials = first.measurement, [each.measurement.trials[0] for each in timed]
    steps = [ranks.RankSteps(trial.blocks, trial.memory or Memory(rss_bytes=0), trial.totals) for trial in trials]
    rows = [
        Rank(rank=each.rank, step_ms=sum(means.values()), phase_ms=means, host=each.host, trace=each.measurement.trace)
        for each, means in zip(timed, map(ranks.RankSteps.mean_phase_ms, steps), strict=True)
    ]
    index, (blocks, memory, totals) = ranks.merge(steps)
    assert totals
    if missing:
        totals.samples = None
    slowest = timed[index].measurement
    together = structs.replace(
        slowest,
        # The first rank's device, so that the config is the same whichever rank was slowest.
        config=structs.replace(own.config if own.trials else slowest.config, ranks=world_size),
        folder=own.folder,
        code=own.code,
        # The first rank validates and saves, while the others wait in some step.
        wall_s=own.wall_s,
        rare_costs=own.rare_costs,
        forecast=own.forecast,
        trace=None if first.rank else own.trace,
        ranks=rows,
        run_memory_bytes=max(each.measurement.run_memory_bytes or 0 for each in timed) or None,
        trials=[structs.replace(trials[index], blocks=blocks, memory=memory, totals=totals)],
        samples_per_step=max(1, round(totals.samples / totals.steps)) if totals.samples else None,
        flops_per_step=slowest.flops_per_step and world_size * slowest.flops_per_step,
    )
    samples.count_work(together)
    return together, notes
