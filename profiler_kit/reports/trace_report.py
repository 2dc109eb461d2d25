"""What to say about a trace."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core.explanations import (
    Analysis,
    Change,
    Explanation,
    Gpu,
    TraceDifference,
)
from profiler_kit.reports import headlines, trace_tables
from profiler_kit.reports.document import (
    ALWAYS,
    VERBOSE,
    Bar,
    Heading,
    Items,
    KeyValues,
    Paragraph,
    Part,
    Table,
    as_detail,
    first_rows,
)
from profiler_kit.reports.findings import ADVICE
from profiler_kit.reports.text import DASH, duration, figure, joined, percent, shortened, signed

Row = list[str | Bar]
MOST_TRACES = 8


def describe(analysis: Analysis, top: int) -> list[Part]:
    traces = analysis.traces
    parts: list[Part] = [Heading(extent_of_job(traces)), ranks(traces), *findings(analysis)] if traces[1:] else []
    if analysis.differences:
        parts += [part for each in analysis.differences for part in difference(each, top)]
        damage = [
            (title(t), f.message) for t in analysis.against + traces for f in t.findings if f.code == "trace_damaged"
        ]
        return [Items(damage), *parts] if damage else parts
    if len(traces) == 1:
        return _one(traces[0].exposed(), top)
    if not are_ranks(traces):
        return [*parts, *_of_others(traces), *as_detail(VERBOSE, (x for t in traces for x in _one(t.exposed(), top)))]
    said = Paragraph(f"Rank {traces[0].rank} follows; --format html or json has every rank.", quiet=True)
    return [*parts, *_of_others(traces[1:], traces[0]), said, *_one(traces[0].exposed(), top)]


def _of_others(traces: list[Explanation], shown: Explanation | None = None) -> list[Part]:
    """The findings of traces that one screen has no room for, each code once, and what their figures leave out."""
    said: dict[str, list[tuple[str, str]]] = {}
    for found in traces:
        for finding in found.findings:
            said.setdefault(finding.code, []).append((title(found), finding.message))
        if left_out := [text for name, text in overview(found) if name == "Left out"]:
            said.setdefault("Left out", []).append((title(found), f"{joined(left_out, '; ')}."))
    known = {finding.code for finding in shown.findings if finding.code in ADVICE} if shown else set()
    said = {code: each for code, each in said.items() if code not in known}
    rows = [(f"{code} ({x[0][0]}{f' and {len(x) - 1} more' * (len(x) > 1)})", x[0][1]) for code, x in said.items()]
    return [Items(rows, detail=[1 if code in ADVICE else ALWAYS for code in said])] if rows else []


def _one(found: Explanation, top: int) -> list[Part]:
    """One screen has the operators only where the step's time goes to them."""
    largest = headlines.dominant(headlines.costs(found))
    is_waiting = largest[0] in ("data", "idle", "communication")
    work = [Paragraph(totals_line(found), quiet=True, detail=2), *_first(trace_tables.kinds(found, top), 2, 2, 2, 5)]
    work += _first(trace_tables.operators(found, top), 3, 3, 3, 5, 5)
    rest = [
        *trace_tables.shapes(found, top // 2),
        *trace_tables.modules(found, top),
        *trace_tables.roofline(found, top),
        *trace_tables.kernels(found, top // 2, 90),
    ]
    return [
        Heading(title(found)),
        KeyValues(overview(found)),
        *as_detail(4 if found.gpu else 1, phases(found)),
        *findings(found),
        *as_detail(VERBOSE if is_waiting else ALWAYS, work),
        *as_detail(VERBOSE, rest),
        *as_detail(2 if largest[0] == "idle" else VERBOSE, _first(trace_tables.gaps(found), 3, 3, 3)),
        *as_detail(VERBOSE, trace_tables.memory(found.memory)),
    ]


def _first(parts: list[Part], *levels: int) -> list[Part]:
    """A table with these levels for its first rows, and its notes with the first of them."""
    return [first_rows(x, *levels) if isinstance(x, Table) else replace(x, detail=levels[0]) for x in parts]


def are_ranks(traces: list[Explanation]) -> bool:
    return len({found.rank for found in traces} - {None}) == len(traces) > 1


def extent_of_job(traces: list[Explanation]) -> str:
    if not are_ranks(traces):
        return f"{len(traces)} traces"
    size = traces[0].world_size
    return which_ranks(len(traces), size if all(found.world_size == size for found in traces) else None)


def which_ranks(count: int, world_size: int | None) -> str:
    if not world_size or world_size < count:
        return f"{count} ranks, of a job whose size is not known"
    return f"All {count:,} ranks of the job" if count == world_size else f"{count:,} of the job's {world_size:,} ranks"


def rank_name(found: Explanation) -> str:
    return f"rank {found.rank}" + (f" of {found.world_size:,}" if found.world_size else "")


def title(found: Explanation) -> str:
    return short_path(found.file)


def short_path(file: str) -> str:
    path = Path(file)
    return str(Path(*path.parts[-2:])) if path.name.startswith("trace.") else path.name


def extent(found: Explanation) -> str:
    return f"the whole trace ({found.steps} step{'s' if found.steps > 1 else ''})" if found.steps else "the whole trace"


def overview(found: Explanation) -> list[tuple[str, str]]:
    rows = [("Step", step_line(found))]
    if found.step_ms is None:
        rows = [("Length", f"{duration(found.span_ms)}, with no step marks")]
    if found.rank is not None and (found.world_size or 0) > 1:
        rows.append(("Rank", f"{found.rank} of the job's {found.world_size:,}"))
    if found.partial_steps:
        rows.append(("Left out", f"{found.partial_steps} step(s) that the trace holds only in part"))
    if found.async_events:
        rows.append(("Left out", f"{found.async_events:,} async events, which belong to no thread"))
    if found.earlier_device_ms:
        rows.append(("Left out", f"{duration(found.earlier_device_ms)} of device work that earlier steps launched"))
    if found.unread_devices:
        rows.append(
            ("Left out", f"{shortened(', '.join(found.unread_devices), 200)}, whose events profkit cannot read")
        )
    if found.tracing_slowdown:
        rows.append(("Tracing", slowdown(found)))
    for gpu in found.devices:
        rows.append((gpu.device or gpu.name, _gpu_line(gpu)))
    return rows


def step_line(found: Explanation) -> str:
    cost = f"{headlines.largest_cost(headlines.costs(found))} (mean of {found.steps} step{'s' * (found.steps != 1)})"
    if found.pace_ms == found.step_ms:
        return f"{duration(found.step_ms)}{cost}"
    return f"{duration(found.pace_ms)} on the GPU{cost}; the host launches it in {duration(found.step_ms)}"


def totals_line(found: Explanation) -> str:
    work = "device work" if found.basis == "device" else "operator time"
    hidden = found.gpu and found.gpu.exposed_communication_ms < found.gpu.communication_ms
    without = ", without the communication that computation hides" if hidden else ""
    return f"Totals over {extent(found)}. Shares are of all {work}, {duration(found.work_ms)}{without}."


def slowdown(found: Explanation) -> str:
    return f"a traced step took {found.tracing_slowdown:.2f}x the timed one" if found.tracing_slowdown else ""


def _gpu_line(gpu: Gpu) -> str:
    def share(ms: float) -> str:
        return percent(ms / (gpu.span_ms or 1))

    return joined(
        [
            f"busy {share(gpu.busy_ms)} of {duration(gpu.span_ms)}",
            f"{gpu.kernel_count:,} kernels",
            gpu.communication_ms and f"only communicating for {share(gpu.exposed_communication_ms)} of that span",
            gpu.exposed_copy_ms and f"only copying for {share(gpu.exposed_copy_ms)}",
            gpu.card,
        ]
    )


def phases(found: Explanation) -> list[Part]:
    total, device = sum(found.phase_ms.values()) or 1.0, found.phase_device_ms
    if found.phase_ms.keys() <= {"other"}:
        return []
    rows: list[Row] = [
        [name, *([duration(device.get(name))] if device else []), duration(ms), percent(ms / total), Bar(ms / total)]
        for name, ms in found.phase_ms.items()
    ]
    columns = [
        "Phase, per step" if found.steps else "Phase",
        *(["Device", "Host"] if device else ["Time"]),
        "Share",
        "",
    ]
    return [Table(columns, rows, "l" + "r" * (len(columns) - 2) + "l")]


def findings(source: Explanation | Analysis) -> list[Part]:
    rows = [(finding.code, finding.message) for finding in source.findings]
    return [Heading("Findings"), Items(rows)] if rows else []


def ranks(traces: list[Explanation]) -> Table:
    of_gpu = ["GPU busy", "Comm.", "Exposed"] if any(found.gpu for found in traces) else []

    def row(found: Explanation) -> Row:
        name = str(found.rank) if are_ranks(traces) else title(found)
        gpu = found.gpu
        times = (gpu.busy_ms, gpu.communication_ms, gpu.exposed_communication_ms) if gpu and gpu.span_ms else ()
        shares = [percent(ms / gpu.span_ms) for ms in times] if gpu and times else [DASH] * len(of_gpu)
        return [name, figure(found.pace_ms), *shares, " ".join(finding.code for finding in found.findings)]

    columns = ["Rank" if are_ranks(traces) else "Trace", "Step ms", *of_gpu, "Findings"]
    levels = [ALWAYS if at < MOST_TRACES else 6 for at in range(len(traces))]
    return Table(columns, [row(found) for found in traces], f"wr{'r' * len(of_gpu)}w", detail=levels)


def why(moved: list[Change]) -> str:
    return joined(f"{change.name} {signed(change.ms)} ms" for change in moved)


def difference(found: TraceDifference, top: int) -> list[Part]:
    step = found.step
    parts: list[Part] = [
        Heading(f"{short_path(found.after)} against {short_path(found.before)}"),
        KeyValues(
            [
                ("Step", f"{duration(step.before_ms)} before, {duration(step.after_ms)} after: {signed(step.ms)} ms"),
                ("Mostly", why([change for change in found.kinds[:4] if change.ms]) or "no change"),
            ]
        ),
    ]
    tables = {"Phase": found.phases, "Kind of work": found.kinds, "Module": found.modules, "Operator": found.operators}
    for name, moved in tables.items():
        rows: list[Row] = [
            [shortened(change.name, 160), figure(change.before_ms), figure(change.after_ms), signed(change.ms)]
            for change in moved[:top]
        ]
        if rows:
            level = {"Kind of work": 1, "Phase": 2, "Operator": 3}.get(name, 4)
            levels = [level if change.ms and at < 4 else VERBOSE for at, change in enumerate(moved[:top])]
            parts.append(Table([f"{name}, per step", "Before ms", "After ms", "Change"], rows, "wrrr", detail=levels))
    return [*parts, Paragraph(" ".join(found.notes), quiet=True)]


def rows(analysis: Analysis) -> list[dict[str, Any]]:
    """Every table in one, for CSV."""
    listed: list[dict[str, Any]] = []
    for found in analysis.traces:
        phase_rows = [{"name": name, "step_ms": ms} for name, ms in found.phase_ms.items()]
        tables = {
            name: list(map(structs.asdict, getattr(found, f"{name}s"))) for name in ("operator", "module", "kernel")
        }
        for table, items in ({"phase": phase_rows} | tables).items():
            listed += [{"file": found.file, "table": table, **item} for item in items]
    for each in analysis.differences:
        for table in ("phase", "kind", "module", "operator"):
            changed = getattr(each, f"{table}s")
            listed += [{"file": each.after, "table": f"{table} change", **structs.asdict(item)} for item in changed]
    return [{key: value for key, value in row.items() if key != "phase_ms"} for row in listed]
