"""For each operator and shape, the time that it took beside the least that the device's peaks allow."""

import re
from collections import Counter
from typing import Any

import numpy as np

from profiler_kit.core.explanations import Roofline, RooflineRow
from profiler_kit.core.peaks import Peak, datasheet
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.calls import Calls
from profiler_kit.traces.columns import TraceColumns, ms, totals
from profiler_kit.traces.operator_work import OperatorWork, formula_of, work_of

_TF32_KERNEL = re.compile(r"[tx]f32|s1688")
_ALL_WEIGHTS = re.compile(r"aten::_(foreach|fused)_")


def roofline_of(
    calls: Calls, kind: np.ndarray, given: Peak | None, steps: int = 0, update_bytes: int = 0
) -> Roofline | None:
    """The roofline table. None for a trace without the shapes and types of inputs.

    A trace does not give the size of a list of tensors. So an optimizer that updates all weights at once gets a row
    only if `update_bytes` says what one update has to move.
    """
    given = given.fastest() if given and given.source != "datasheet" else None  # The datasheet has every precision.
    trace, size = calls.trace, len(calls.parent)
    known = calls.is_operator & (trace.inputs > 0) & trace.named(formula_of)
    if not known.any():
        return None
    at_once = calls.is_operator & trace.named(_ALL_WEIGHTS.match) & (kind == kinds.KINDS.index(kinds.OPTIMIZER))
    known |= at_once
    # All that runs within an operator, such as a convolution's copies to another layout, is part of its time.
    holder = tree.nearest(calls.parent, known & (tree.above(calls.parent, known) < 0))
    if calls.device_ns is None:
        rows = np.flatnonzero(calls.is_operator)
        cost, holder = calls.self_ns[rows], holder[rows]
    else:
        rows = np.flatnonzero(trace.is_work)
        cost, holder = (trace.end - trace.start)[rows], tree.pick(holder, calls.owner[rows], -1)
        # The card's memory is not what bounds these.
        holder[np.isin(kind[rows], [kinds.KINDS.index(name) for name in (kinds.TRANSFERS, kinds.COMMUNICATION)])] = -1
    held = holder >= 0
    time_ns = totals(holder[held], cost[held], size)
    in_tf32 = totals(holder[held], trace.named(_TF32_KERNEL.search)[rows[held]], size)

    update_ns = time_ns[at_once].sum()
    time_ns[at_once] = 0
    timed, width = np.flatnonzero(time_ns), len(trace.input_records)
    pairs, group = np.unique(trace.name[timed].astype(np.int64) * width + trace.inputs[timed], return_inverse=True)
    sums = (totals(group, each, len(pairs)).tolist() for each in (None, time_ns[timed], in_tf32[timed]))
    device = _card(trace) if calls.device_ns is not None else ""
    merged: dict[object, list[Any]] = {}
    for pair, count, total_ns, tf32 in zip(pairs.tolist(), *sums, strict=True):
        name = trace.names[pair // width]
        if found := work_of(name, trace.input_records[pair % width]):
            entry = merged.setdefault((name, repr(found), bool(tf32)), [name, *found, bool(tf32), 0, 0.0])
            entry[-2:] = entry[-2] + count, entry[-1] + total_ns
    table = [_row(given, device, *entry) for entry in merged.values()]
    if update_ns and update_bytes and steps:
        table.append(
            _row(given, device, "optimizer", [], OperatorWork(0, update_bytes, "fp32"), False, steps, float(update_ns))
        )
    table.sort(key=lambda row: (row.floor_ms or 0.0) - row.time_ms)
    flops = Counter[str]()
    for row in table:
        flops[row.precision] += row.flops * row.calls
    peak = given or datasheet(device, max(flops, key=flops.__getitem__, default="fp32"))
    return Roofline(peak=peak, coverage=sum(row.time_ms for row in table) / (ms(cost.sum()) or 1.0), operators=table)


def _card(trace: TraceColumns) -> str:
    """The card's name, unless the machine has cards of several kinds."""
    listed = trace.fact("deviceProperties")
    names = {
        str(trace.fact("deviceProperties", at, "name")) for at in range(len(listed) if isinstance(listed, list) else 0)
    }
    return names.pop() if len(names) == 1 else ""


def _row(
    given: Peak | None,
    device: str,
    name: str,
    shapes: list[list[int]],
    work: OperatorWork,
    tf32: bool,
    calls: int,
    total_ns: float,
) -> RooflineRow:
    precision, peak = work.precision, datasheet(device, work.precision)
    # A float32 product may run in TF32. Its kernel's name shows that, or else a speed that fp32 cannot reach.
    is_too_fast = peak is not None and 1e9 * work.flops * calls > peak.flops_per_s * total_ns
    if precision == "fp32" and (tf32 or is_too_fast) and (faster := datasheet(device, "tf32")):
        precision, peak = "tf32", faster
    row = RooflineRow(
        name=name,
        shapes=shapes,
        precision=precision,
        calls=calls,
        flops=work.flops,
        bytes=work.bytes,
        time_ms=ms(total_ns),
    )
    row.misaligned = sorted({size for size in work.sizes if size % 8}) if precision in ("bf16", "fp16") else []
    if peak := given or peak:
        computing_s, moving_s = work.flops / peak.flops_per_s, work.bytes / peak.bytes_per_s
        row.floor_ms = ms(1e9 * calls * max(computing_s, moving_s))
        row.bound = "compute" if computing_s > moving_s else "memory"
    return row
