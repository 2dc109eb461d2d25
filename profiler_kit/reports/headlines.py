"""The answer in one line: which config, or which cost."""

from profiler_kit.analysis.comparison import is_wrong
from profiler_kit.core.explanations import Explanation
from profiler_kit.core.measurement import COMPUTE
from profiler_kit.core.result import Result, Run
from profiler_kit.reports.text import duration, percent

PASSES = ("forward", "backward", COMPUTE)
_COSTS = {
    "data": "waiting for data",
    "communication": "waiting for other ranks",
    "other": "outside forward, backward and the update",
    "idle": "with the GPU idle",
}


def headline(run: Run, measured: list[int], names: list[str]) -> tuple[str, int | None]:
    """A report's first line, and the index of the result that it is about."""
    if not measured:
        return "Nothing was measured", None
    compared = {index: found for index in measured if (found := run.results[index].comparison)}
    if len(measured) == 1:
        return f"A step takes {step_and_cost(run.results[measured[0]])}", measured[0]
    if slower := [index for index in compared if compared[index].regression]:
        return f"Regression: {names[slower[0]]} is slower than the baseline", slower[0]
    if len(run.best) == 1 and (found := compared.get(best := run.best[0].best)) and found.verdict == "faster":
        tie = f", though {len(run.best[0].ties)} more may be as fast" if run.best[0].ties else ""
        return f"{names[best]} is fastest, at {found.speedup:.2f}x the baseline{tie}", best
    if len(run.best) > 1 or not compared:
        return f"{len(measured)} configs, side by side", None
    verdicts = [found.verdict for index, found in compared.items() if not is_wrong(run.results[index])]
    if len(compared) == 1 and verdicts in (["slower"], ["faster"], ["same"]):
        (only,) = compared
        return f"{names[only]} is {'as fast as' if verdicts == ['same'] else f'{verdicts[0]} than'} the baseline", only
    if set(verdicts) == {"unclear"}:
        which = names[min(compared)] if len(compared) == 1 else "any config"
        return f"These timings cannot tell whether {which} differs from the baseline", measured[0]
    if "faster" in verdicts:
        return f"{verdicts.count('faster')} of {len(compared)} configs are faster than the baseline", None
    return "No correct config is shown to be faster than the baseline", measured[0]


def step_and_cost(result: Result) -> str:
    return f"{duration(result.step_time_ms)}{largest_cost(phases(result), estimated=bool(result.phase_estimate))}"


def phases(result: Result) -> dict[str, float]:
    return {name: ms for name, ms in (result.corrected().phase_ms or {}).items() if ms is not None}


def dominant(times: dict[str, float]) -> tuple[str, ...]:
    """The phases that take the most time. The model's passes count together, since the same code makes them."""
    groups = [PASSES, *((name,) for name in times if name not in PASSES)]
    return max(groups, key=lambda names: sum(times.get(name, 0.0) for name in names))


def largest_cost(times: dict[str, float], *, estimated: bool = False) -> str:
    if len(times) < 2 or not sum(times.values()):
        return ""
    largest = max(times, key=times.__getitem__)
    share = ("an estimated " if estimated else "") + percent(times[largest] / sum(times.values()))
    return f", {share} of it {_COSTS.get(largest, f'in {largest}')}"


def costs(found: Explanation) -> dict[str, float]:
    """On a GPU, the host's phases say little of what the step waits for."""
    if not (gpu := found.gpu):
        return found.phase_ms
    computing, waiting = gpu.busy_ms - gpu.exposed_communication_ms, gpu.idle_ms.get("data", 0.0)
    idle = gpu.span_ms - gpu.busy_ms - waiting
    return {
        "the GPU's own work": computing,
        "communication": gpu.exposed_communication_ms,
        "data": waiting,
        "idle": idle,
    }
