"""The tables of one trace: its kinds of work, operators, layers, kernels and memory."""

from collections import defaultdict
from itertools import takewhile

from msgspec import structs

from profiler_kit.core.explanations import (
    COMMUNICATION_MODULE,
    LOSS_MODULE,
    Explanation,
    MemoryUse,
    Module,
    RooflineRow,
    shapes_text,
)
from profiler_kit.reports.document import (
    Bar,
    KeyValues,
    Paragraph,
    Part,
    Table,
)
from profiler_kit.reports.text import DASH, duration, figure, joined, percent, scaled, shortened

Row = list[str | Bar]
_NO_OPERATOR = {
    "graph": "a replayed graph launched it",
    "outside": "it was launched outside any operator",
    "no_launch": "its launch is not in the trace",
}


def kinds(found: Explanation, top: int) -> list[Part]:
    times: dict[str, dict[str, float]] = {}
    for kind in found.kinds:
        times.setdefault(kind.kind, defaultdict(float))[kind.phase] += kind.ms
    total = sum(kind.ms for kind in found.kinds)
    shown = [phase for phase in ("forward", "backward") if any(each[phase] for each in times.values())]
    rows: list[Row] = [
        [
            name,
            *(figure(each[phase] or None) for phase in shown),
            figure(sum(each.values())),
            percent(sum(each.values()) / total),
        ]
        for name, each in sorted(times.items(), key=lambda item: -sum(item[1].values()))[:top]
    ]
    columns = [
        "Kind of work" + ", device time" * (found.basis == "device"),
        *(f"{phase.capitalize()} ms" for phase in shown),
        "All ms",
        "Share",
    ]
    return [Table(columns, rows, "w" + "r" * (len(columns) - 1))] if rows else []


def operators(found: Explanation, top: int, by_phase: bool = False) -> list[Part]:
    on_device = found.basis == "device"
    total = found.work_ms
    shown = [phase for phase in found.phase_ms if by_phase and phase != "other"]
    rows: list[Row] = [
        [
            shortened(op.name, 160),
            f"{op.calls:,}",
            figure(op.self_ms),
            *([figure(op.device_ms)] if on_device else []),
            *(figure(op.phase_ms.get(phase)) for phase in shown),
            percent(((op.device_ms or 0) if on_device else op.self_ms) / total),
        ]
        for op in found.operators[:top]
    ]
    columns = [
        "Operator",
        "Calls",
        "Self ms",
        *(["Device ms"] if on_device else []),
        *(f"In {p}" for p in shown),
        "Share",
    ]
    return [Table(columns, rows, "w" + "r" * (len(columns) - 1)), *without_operator(found)] if rows else []


def without_operator(found: Explanation) -> list[Part]:
    if (ms := found.device_ms_without_operator or 0.0) < 0.01 * found.work_ms:
        return []
    causes = ", or ".join(_NO_OPERATOR[cause] for cause, part in found.without_operator_ms.items() if part > ms / 10)
    said = f"{duration(ms)} of device time has no operator{': ' * bool(causes)}{causes}."
    return [Paragraph(f"{said} Kinds of work and kernels include it.", quiet=True)]


def shapes(found: Explanation, top: int) -> list[Part]:
    rows: list[Row] = [
        [
            f"{shortened(each.name, 60)} {_shapes(each.shapes)}",
            f"{each.calls:,}",
            figure(each.device_ms or each.self_ms),
        ]
        for each in found.shapes[:top]
        if each.device_ms != 0
    ]
    columns = ["By input shape", "Calls", "Device ms" if found.basis == "device" else "Self ms"]
    return [Table(columns, rows, "wrr")] if rows else []


def roofline(found: Explanation, top: int) -> list[Part]:
    if not (line := found.roofline) or not (peak := line.peak):
        return []
    rows: list[Row] = [
        [roofline_label(row), f"{row.calls:,}", figure(row.time_ms), figure(row.floor_ms), row.bound or DASH]
        for row in line.operators[:top]
    ]
    limits = f"{scaled(peak.flops_per_s, 'FLOP/s')}{f' in {peak.precision}' * bool(peak.precision)}"
    source = {"datasheet": f"the datasheet of the {peak.device}", "measured": "the measured peak"}.get(
        peak.source, "the peak that you gave"
    )
    to_win = sum(row.to_win_ms for row in line.operators) / found.work_ms
    said = (
        f"The floor is the least time that {source} allows: {limits} and {scaled(peak.bytes_per_s, 'B/s')}. "
        f"The roofline covers {percent(line.coverage)} of {'device' if found.gpu else 'operator'} time, and "
        f"{percent(to_win)} of all that time lies above the floors. No real kernel quite reaches its floor."
    )
    columns = ["Furthest from the limit", "Calls", "ms", "Floor ms", "Bound"]
    return [Table(columns, rows, "wrrrl"), Paragraph(said, quiet=True)]


def roofline_label(row: RooflineRow) -> str:
    return f"{row.name} {_shapes(str(row.shapes))}"


def _shapes(text: str) -> str:
    return shortened(shapes_text(text), 100)


def own_times(all_modules: list[Module]) -> list[Module]:
    """Each module without the modules inside it, slowest first."""
    own = {module.name: structs.replace(module) for module in all_modules}
    for module in all_modules:
        if holder := own.get(module.parent or ""):
            holder.forward_ms = max(0.0, holder.forward_ms - module.forward_ms)
            holder.backward_ms = max(0.0, holder.backward_ms - module.backward_ms)
    return sorted(own.values(), key=_slowest)


def _slowest(module: Module) -> float:
    return -module.forward_ms - module.backward_ms


def module_table(title: str, found: Explanation, chosen: list[Module], steps: int = 1) -> Table:
    total, backward = found.work_ms, any(module.backward_ms for module in (*found.modules, *chosen))
    # Wrappers that hold every module would only make each name longer.
    paths = [module.name.split(".")[:-1] for module in found.modules if module.name.count(".") > 1]
    common = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    shared = "".join(f"{parts[0]}." for parts in common)
    shared = shared if len(shared) > 16 else ""

    def name(module: Module) -> str:
        path = f"...{module.name[len(shared) :]}" if shared and module.name.startswith(shared) else module.name
        return shortened(f"{path}  {module.type}" if module.type and module.type not in path else path, 160)

    rows: list[Row] = [
        [
            name(module),
            figure(module.forward_ms / steps),
            *([figure(module.backward_ms / steps)] if backward else []),
            percent((module.forward_ms + module.backward_ms) / total),
        ]
        for module in chosen
    ]
    return Table(
        [title, "Forward ms", *(["Backward ms"] if backward else []), "Share"], rows, "wrr" + ("r" if backward else "")
    )


def unattributed(found: Explanation) -> Module:
    times = found.unattributed_ms
    return Module(name="(unattributed)", forward_ms=times.get("forward", 0), backward_ms=times.get("backward", 0))


def modules(found: Explanation, top: int) -> list[Part]:
    if not found.modules:
        return []
    level = [module for module in found.modules if module.parent is None]
    holders = {module.parent for module in found.modules}
    most_ms = 0.6 * sum(-_slowest(module) for module in level if module.name not in (LOSS_MODULE, COMMUNICATION_MODULE))
    # Open whatever holds most of the model, as a wrapper or the model itself does.
    while large := [module for module in level if module.name in holders and -_slowest(module) > most_ms]:
        level.remove(large[0])
        level += [module for module in found.modules if module.parent == large[0].name]
    shown = [*sorted(level, key=_slowest)[:top], unattributed(found)]
    table = module_table("Module", found, shown)
    if (rest := 1 + sum(map(_slowest, shown)) / found.work_ms) >= 0.005:
        table.rows.append(["(the update, and all else)", *[DASH] * (len(table.columns) - 2), percent(rest)])
    return [
        table,
        module_table("Slowest layers", found, own_times(found.modules)[: top // 2]),
    ]


def kernels(found: Explanation, top: int, name_length: int) -> list[Part]:
    if not found.kernels:
        return []
    rows: list[Row] = [
        [shortened(each.name.removeprefix("void "), name_length), each.kind, f"{each.calls:,}", figure(each.total_ms)]
        for each in found.kernels[:top]
    ]
    return [Table(["Kernel", "Kind, by its name", "Calls", "Total ms"], rows, "wlrr")]


def gaps(found: Explanation) -> list[Part]:
    gpu = max(found.devices, key=lambda device: device.busy_ms, default=None)
    if not gpu or not gpu.gaps:
        return []
    causes = joined(
        f"{duration(ms)} {'with work queued' if cause == 'queued' else f'with the host in {cause}'}"
        for cause, ms in gpu.idle_ms.items()
    )
    rows: list[Row] = [[figure(gap.at_ms), figure(gap.ms), shortened(gap.host, 120)] for gap in gpu.gaps]
    return [
        KeyValues([(f"{gpu.device or gpu.name} idle", causes)]),
        Table(["At ms", "Idle ms", "The host, meanwhile"], rows, "rrw"),
    ]


def memory(use: MemoryUse | None) -> list[Part]:
    if use is None:
        return []
    what = "allocated" if use.absolute else "of tensors made during the trace"
    where = joined([use.peak_phase != "other" and use.peak_phase, use.peak_operator, use.peak_module])
    rows = [("Memory peak", f"{scaled(use.peak_bytes, 'B')} {what}, on {use.device}"), ("Reached in", where)]
    rows.append(("Held by", joined(f"{holder.operator} {scaled(holder.bytes, 'B')}" for holder in use.holders[:5])))
    return [KeyValues([row for row in rows if row[1]])]
