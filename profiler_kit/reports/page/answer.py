"""The first screen: which config or which cost, how sure that is, what to beware of, and what to change."""

from profiler_kit.core.result import Result
from profiler_kit.reports import tune_report
from profiler_kit.reports.document import Items, Paragraph, Part
from profiler_kit.reports.headlines import step_and_cost
from profiler_kit.reports.numerics import what_agrees
from profiler_kit.reports.text import duration, figure, percent, scaled


def certainty(result: Result) -> list[Part]:
    if not ((found := result.comparison) and found.low and found.high):
        return []
    said = f"The true speed-up is between {found.low:.2f}x and {found.high:.2f}x, at 95%, from {found.rounds} rounds."
    checked = ""
    if result.numerics and result.numerics.ok:
        checked = f" It {what_agrees(result.numerics, is_script=bool(result.config.script))}."
    return [Paragraph(f"{said}{checked} Its step takes {step_and_cost(result)}.")]


def warnings(result: Result) -> list[Part]:
    rows = [(each.code, each.message) for each in result.findings if each.code in tune_report.WARNINGS]
    return [Items(rows)] if rows else []


def stats(result: Result) -> list[tuple[str, str]]:
    found, result = result.comparison, result.corrected()
    figures = [
        (duration(result.step_time_ms), "a step"),
        (figure(result.samples_per_s), "samples a second"),
        (scaled(result.peak_memory_bytes, "B"), "peak memory"),
        (scaled(result.workers_memory_bytes, "B"), "in the loader's workers"),
        (
            scaled(result.flops_per_s, "FLOP/s") if not found else "-",
            "at least" if result.flops_left_out else "compute",
        ),
        (percent(result.mfu), "MFU, at least" if result.flops_left_out else "MFU"),
    ]
    return [stat for stat in figures if stat[0] != "-"]


def typical(results: list[Result]) -> str:
    return " or ".join(sorted({"mean" if result.averaged else "median" for result in results if result.step_ms}))
