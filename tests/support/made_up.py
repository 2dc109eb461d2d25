"""Runs with timings of our choosing, for the code that only computes or prints."""

from msgspec import structs

from profiler_kit.analysis.results import measurement_of, results_of
from profiler_kit.core.config import Config, labels
from profiler_kit.core.measurement import Block, Measurement, Memory, Trial, WarmUp
from profiler_kit.core.result import Run


def block(steps, **fields):
    shares = {"forward": 0.3, "backward": 0.6, "update": 0.1}
    phases = {name: [share * ms for ms in steps] for name, share in shares.items()}
    return Block(phase_ms=phases, **{"wall_s": sum(steps) / 1000, "cpu_s": sum(steps) / 1000} | fields)


def trial(blocks, round=0, first_step_ms=50.0):
    warm_up = WarmUp(first_step_ms=first_step_ms, steps=3, step_ms=10.0, settled=True)
    memory = Memory(rss_bytes=400_000_000)
    return Trial(round=round, sitting=round + 1, took_turns=True, warm_up=warm_up, memory=memory, blocks=blocks)


def measurement(trials, status="ok", **settings):
    config = Config(**{"model": "toy"} | settings)
    return Measurement(
        config=config, status=status, trials=trials, samples_per_step=config.batch_size, device_name="A CPU"
    )


def of_trials(trials, **settings):
    return results_of([measurement(trials, **settings)], cores=2)[0][0]


def changed(result, **fields):
    """As if its measurement had had these."""
    return results_of([structs.replace(measurement_of(result), **fields)], cores=2)[0][0]


def result(rounds_ms, first_step_ms=50.0, **settings):
    """One round for each step time given."""
    trials = [trial([block([ms] * 2) for _ in range(3)], at, first_step_ms) for at, ms in enumerate(rounds_ms)]
    return of_trials(trials, **settings)


def around(ms, wobble=0.002, rounds=5):
    return [ms * (1 + wobble * (index - (rounds - 1) / 2)) for index in range(rounds)]


def run(*results, id="20260101-000000-aaaa", **environment):
    group = list(map(measurement_of, results))
    for index, (made, label) in enumerate(zip(group, labels([made.config for made in group]), strict=True)):
        made.label, made.folder = label, f"{index + 1:02}-toy"
    results, best = results_of(group, cores=2)
    return Run(
        id=id,
        created_utc="2026-01-01T00:00:00+00:00",
        environment={"cpu": "A CPU", "cores": 2, "logical_cores": 2, "torch": "2.11.0"} | environment,
        results=results,
        best=[best] if best else [],
    )
