"""The first screen: which config or which cost, how sure that is, what to beware of, and what to change."""

from profiler_kit.analysis.comparison import is_wrong
from profiler_kit.core.explanations import Explanation
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import tune_report
from profiler_kit.reports.document import Items, Paragraph, Part
from profiler_kit.reports.numerics import what_agrees
from profiler_kit.reports.text import duration, figure, percent, scaled


def headline(run: Run, measured: list[int], names: list[str]) -> tuple[str, int | None]:
    """The report's first line, and the index of the result that it is about."""
    if not measured:
        return "Nothing was measured", None
    compared = {index: found for index in measured if (found := run.results[index].comparison)}
    if len(measured) == 1:
        return f"A step takes {_step(run.results[measured[0]])}", measured[0]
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
    if "faster" in verdicts:
        return f"{verdicts.count('faster')} of {len(compared)} configs are faster than the baseline", None
    return "No correct config is shown to be faster than the baseline", measured[0]


def certainty(result: Result) -> list[Part]:
    if not ((found := result.comparison) and found.low and found.high):
        return []
    said = f"The true speed-up is between {found.low:.2f}x and {found.high:.2f}x, at 95%, from {found.rounds} rounds."
    checked = ""
    if result.numerics and result.numerics.ok:
        checked = f" It {what_agrees(result.numerics, is_script=bool(result.config.script))}."
    return [Paragraph(f"{said}{checked} Its step takes {_step(result)}.")]


def warnings(result: Result) -> list[Part]:
    rows = [(each.code, each.message) for each in result.findings if each.code in tune_report.WARNINGS]
    return [Items(rows)] if rows else []


def _step(result: Result) -> str:
    step_ms = (result.comparison and result.comparison.step_ms) or result.typical_ms
    return f"{duration(step_ms)}{largest_cost(phases(result), estimated=bool(result.phase_estimate))}"


_COSTS = {
    "data": "waiting for data",
    "communication": "waiting for other ranks",
    "other": "outside forward, backward and the update",
    "idle": "with the GPU idle",
}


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


def stats(result: Result) -> list[tuple[str, str]]:
    found = result.comparison
    paired = (
        found.step_ms / result.typical_ms if found and found.step_ms and result.typical_ms else 1.0
    )  # As in the tables.
    figures = [
        (duration((found and found.step_ms) or result.typical_ms), f"{typical([result])} step"),
        (figure(result.samples_per_s and result.samples_per_s / paired), "samples a second"),
        (scaled(result.peak_memory_bytes, "B"), "peak memory"),
        (scaled(result.workers_memory_bytes, "B"), "in the loader's workers"),
        (
            scaled(result.flops_per_s, "FLOP/s") if not found else "-",
            "at least" if result.flops_left_out else "compute",
        ),
        (percent(result.mfu and result.mfu / paired), "MFU, at least" if result.flops_left_out else "MFU"),
    ]
    return [stat for stat in figures if stat[0] != "-"]


def typical(results: list[Result]) -> str:
    return " or ".join(sorted({"mean" if result.averaged else "median" for result in results if result.step_ms}))


def phases(result: Result) -> dict[str, float]:
    return {name: ms for name, ms in (result.phase_ms or {}).items() if ms is not None}
