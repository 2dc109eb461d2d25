"""Several ranks side by side: how long each computes and waits, and which one the others wait for."""

from profiler_kit.core.explanations import Analysis, Finding
from profiler_kit.core.measurement import COMMUNICATION, DATA
from profiler_kit.core.result import Result
from profiler_kit.reports import single, trace_report
from profiler_kit.reports.document import Paragraph
from profiler_kit.reports.page import figures
from profiler_kit.reports.page.figures import Piece
from profiler_kit.reports.text import duration

MOST_BARS = 32


def of_result(result: Result) -> list[Piece]:
    if len(result.ranks) < 2:
        return []
    bars = []
    for rank in result.ranks[:MOST_BARS]:
        waits = {name: rank.phase_ms[name] for name in (DATA, COMMUNICATION) if name in rank.phase_ms}
        bars.append(
            (f"rank {rank.rank}", {"compute": rank.step_ms - sum(waits.values()), **waits}, duration(rank.step_ms))
        )
    extent = Paragraph(f"{trace_report.which_ranks(len(bars), result.config.ranks)}.", quiet=True)
    return [_slow_rank(result.findings), extent, figures.stacks(bars), *single.ranks(result)]


def of_traces(analysis: Analysis) -> list[Piece]:
    if not trace_report.are_ranks(analysis.traces):
        return []
    bars = []
    for found in analysis.traces[:MOST_BARS]:
        if gpu := found.gpu:
            times = {
                "compute": gpu.busy_ms - gpu.exposed_communication_ms,
                COMMUNICATION: gpu.exposed_communication_ms,
                "idle": gpu.span_ms - gpu.busy_ms,
            }
            per_step = {name: ms * (found.pace_ms or gpu.span_ms) / (gpu.span_ms or 1) for name, ms in times.items()}
            bars.append((f"rank {found.rank}", per_step, duration(sum(per_step.values()))))
    if len({found.steps for found in analysis.traces}) > 1 or not all(
        found.gpu and found.gpu.communication_ms for found in analysis.traces
    ):
        said = Paragraph("A slow rank cannot be told: that takes the same steps on each, with collectives on a GPU.")
    else:
        said = _slow_rank(analysis.findings)
    return [said, *([figures.stacks(bars)] if bars else [])]


def _slow_rank(findings: list[Finding]) -> Paragraph:
    return Paragraph(
        next((x.message for x in findings if x.code == "straggler"), "No rank stands out as the slow one.")
    )
