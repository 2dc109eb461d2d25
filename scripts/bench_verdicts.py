"""How often are verdicts wrong? Compares configs whose true ratio is known, by three methods."""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass

from bench_common import WORKLOADS, background_load, in_fresh_process, print_machine

import profiler_kit
from profiler_kit.analysis.comparison import round_ratios
from profiler_kit.core import allocators
from profiler_kit.core.result import Comparison

PASSES = 20
SMALL_DIFFERENCES = {"identical": ([33, 33], "same"), "3% more": ([33, 34], "slower")}
"""The passes of the two configs, and the right verdict. A step of 33 takes about 50 ms on two cores."""


def usual_s(passes: int, threads: int, torch_timer: bool) -> float:
    """10 warm-up and 40 timed steps, or `torch.utils.benchmark`."""
    import torch
    from bench_workloads import plain_step, repeated
    from torch.utils.benchmark import Timer

    torch.set_num_threads(threads)
    step = plain_step(repeated(2, passes))
    for _ in range(10):
        step()
    if torch_timer:
        return Timer("step()", globals={"step": step}, num_threads=threads).blocked_autorange(min_run_time=1).median
    started = time.perf_counter()
    for _ in range(40):
        step()
    return (time.perf_counter() - started) / 40


@dataclass
class Outcome:
    verdict: str
    interval: str
    covered: bool
    round_spread: float
    errors: dict[str, float]
    seconds: float
    step_ms: float
    start_s: float


def compare(passes: int, options: argparse.Namespace) -> Outcome:
    truth, started = PASSES / passes, time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        baseline, candidate = profiler_kit.run(
            f"{WORKLOADS}:repeated",
            arg={"passes": [PASSES, passes]},
            batch_size=2,
            device="cpu",
            threads=options.threads,
            time=options.time,
            spawn=options.spawn,
            trace=False,
            mlflow=False,
            runs_dir=folder,
        ).results
    seconds, found = time.perf_counter() - started, candidate.comparison
    assert found and found.low and found.high and baseline.step_ms
    speedups = {"profkit": found.speedup}
    for method in ("usual", "torch.utils.benchmark") if options.others else ():
        threads = baseline.config.threads
        first, second = (in_fresh_process(usual_s, n, threads, method != "usual") for n in (PASSES, passes))
        speedups[method] = first / second
    return Outcome(
        verdict=found.verdict,
        interval=f"{found.speedup:.3f} ({found.low:.3f} to {found.high:.3f}) in {found.rounds} rounds",
        covered=found.low <= truth <= found.high,
        round_spread=statistics.stdev(round_ratios(baseline, candidate).values()),
        errors={method: abs(speedup / truth - 1) for method, speedup in speedups.items()},
        seconds=seconds,
        step_ms=baseline.step_ms.median,
        start_s=statistics.median(trial.start_s for trial in candidate.trials[1:]),
    )


def report(title: str, outcomes: list[Outcome]) -> None:
    if not outcomes:
        return
    step_ms, seconds, start_s = (
        statistics.median(getattr(outcome, name) for outcome in outcomes) for name in ("step_ms", "seconds", "start_s")
    )
    print(f"{title}: {len(outcomes)} comparisons of {seconds:.0f} s, step {step_ms:.0f} ms, start {start_s:.2f} s")
    verdicts = dict(Counter(outcome.verdict for outcome in outcomes))
    print(f"  {verdicts}; the interval holds the truth in {sum(outcome.covered for outcome in outcomes)}")
    print(
        f"  rounds differ by {statistics.median(outcome.round_spread for outcome in outcomes):.1%} (median deviation)"
    )
    for method in outcomes[0].errors:
        errors = [outcome.errors[method] for outcome in outcomes]
        beyond = sum(error > 0.02 for error in errors)
        print(
            f"  {method:22} median error {statistics.median(errors):.2%}, worst {max(errors):.1%}, over 2% in {beyond}"
        )


def by_default(function: str, **arguments: object) -> Comparison:
    """Compare with profkit's own time, threads and allocator, and print the row."""
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        baseline, candidate = profiler_kit.run(
            f"{WORKLOADS}:{function}", arg=arguments, batch_size=1, device="cpu", mlflow=False, runs_dir=folder
        ).results
    found = candidate.comparison
    assert found and baseline.step_ms
    print(
        f"{found.verdict:8}{found.speedup:.3f} ({found.low:.3f} to {found.high:.3f}), {found.rounds} rounds, "
        f"{time.perf_counter() - started:.0f} s, step {baseline.step_ms.median:.0f} ms, "
        f"faults {baseline.page_faults_per_step:.0f} and {candidate.page_faults_per_step:.0f}",
        end="",
    )
    return found


def small_differences(count: int) -> None:
    """The cases alternate, and each row has the tally, so that it can be stopped at any time."""
    verdicts = {title: Counter[str]() for title in SMALL_DIFFERENCES}
    for title, (passes, right) in itertools.islice(itertools.cycle(SMALL_DIFFERENCES.items()), count):
        print(f"{title:12}", end="")
        (own := verdicts[title])[by_default("repeated", passes=passes).verdict] += 1
        false = own.total() - own[right] - own["unclear"]
        print(f" | {right} {own[right]} of {own.total()}, false {false}", flush=True)


def more_faults(count: int) -> None:
    for _ in range(count):
        print(f"{'more faults':12}", end="")
        by_default("faulting", passes=33, pages=[0, 3000])
        print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--identical", type=int, default=40)
    parser.add_argument("--ten", type=int, default=20, help="comparisons with 10%% more work")
    parser.add_argument("--five", type=int, default=20, help="comparisons with 5%% more work")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--allocator", default="retain", help="for both configs")
    parser.add_argument("--time", type=float, default=10, help="seconds of timed steps per config")
    parser.add_argument("--spawn", action="store_true")
    parser.add_argument("--load", action="store_true", help="run beside a load that comes and goes")
    parser.add_argument("--others", action="store_true", help="the two other methods as well")
    parser.add_argument("--small", type=int, default=0, help="instead: so many, identical and 3%% apart, by default")
    parser.add_argument("--faults", type=int, default=0, help="instead: so many in which one config only faults more")
    options = parser.parse_args()
    print_machine()
    if options.small or options.faults:
        more_faults(options.faults)
        small_differences(options.small)
        return
    os.environ |= allocators.variables(options.allocator, os.environ)
    cases = {"Identical": (0, options.identical), "10% more": (2, options.ten), "5% more": (1, options.five)}
    for title, (more, count) in cases.items():
        outcomes = []
        for index in range(count):
            with background_load(index if options.load else None):
                outcomes.append(last := compare(PASSES + more, options))
            print(f"{index + 1:3} {last.verdict:8}{last.interval}, {last.seconds:.0f} s", flush=True)
        report(title, outcomes)


if __name__ == "__main__":
    main()
