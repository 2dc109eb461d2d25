"""The rules for traces."""

import re
import statistics
from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import (
    BF16_WEIGHTS,
    CHECK_WORKERS,
    COMPILE,
    FUSED_OPTIMIZER,
    OTHER_LAYOUT,
    Diagnosis,
)
from profiler_kit.core.explanations import QUEUED, Explanation, TraceEvidence

WORTH_SAYING = 0.10
FUSABLE = frozenset({"Adam", "AdamW", "SGD", "Adagrad"})
IDLE = 0.30
HEAVY_OPTIMIZER = 0.25
MISALIGNED, UNFUSED, FILLING = 0.02, 0.25, 0.03
SHORT_KERNEL_MS = 0.03


def _is_cut(seen: TraceEvidence) -> bool:
    """Whether the trace has lost events. What is missing would look like time in which the GPU waits."""
    return seen.explanation.dropped_events > seen.explanation.events / 100 or bool(seen.losses)


def _is_much(found: Explanation, share: float, limit: float) -> bool:
    """Whether a share of the traced work is over a limit, and is over half of that limit of the step too."""
    # Tracing slows the host's operators as it does the step, and leaves a device's kernels as they are.
    step_ms = (found.pace_ms or 0.0) / (max(1.0, found.tracing_slowdown or 1.0) if found.basis == "device" else 1.0)
    return share > limit and share * found.work_ms > limit / 2 * step_ms


def _damage(seen: TraceEvidence) -> Iterator[Diagnosis]:
    dropped, repaired = seen.explanation.dropped_events, seen.explanation.repaired_events
    first = [f"The first damage is at byte {seen.first_damage:,}."] if seen.first_damage else []
    if dropped or repaired or seen.losses or first:
        counts = [f"{dropped:,} event(s) were dropped and {repaired:,} repaired."] if dropped or repaired else []
        effect = "Their time is missing from the figures." if dropped else "No time is lost."
        if _is_cut(seen):
            effect = "The figures cover only what was read, and a gap may be the missing part. Capture it again."
        yield Diagnosis("trace_damaged", " ".join([*(seen.losses + first)[:5], *counts, effect]))


def _input(seen: TraceEvidence) -> Iterator[Diagnosis]:
    found = seen.explanation
    share = found.phase_ms.get("data", 0) / (sum(found.phase_ms.values()) or 1)
    evidence = f"Loading data takes {share:.0%} of the host's step"
    if gpu := found.gpu:  # While the GPU has work, the host may wait for free.
        share = min(share, gpu.idle_ms.get("data", 0) / (gpu.span_ms or 1))
        evidence += f", and the GPU waits for it {share:.0%} of the time"
    if share > WORTH_SAYING and not _is_cut(seen):
        advice = f"Raise the loader's num_workers{', pin memory,' * bool(gpu)} or decode ahead.{CHECK_WORKERS}"
        yield Diagnosis("input_bound", f"{evidence}. {advice}")


def _idle(seen: TraceEvidence) -> Iterator[Diagnosis]:
    found = seen.explanation
    for gpu in sorted(found.devices, key=lambda device: -device.busy_ms):
        if gpu.kernel_count < 10 or not gpu.span_ms or _is_cut(seen):
            continue
        share = sum(time for cause, time in gpu.idle_ms.items() if cause not in ("data", QUEUED)) / gpu.span_ms
        # Tracing slows the host and not the kernels, so part of the waiting may be of its making.
        untraced = 1 - (1 - share) * max(1.0, found.tracing_slowdown or 1.0)
        if untraced <= IDLE:
            if max(0.0, untraced) + (queued := gpu.idle_ms.get(QUEUED, 0) / gpu.span_ms) > IDLE + WORTH_SAYING:
                yield Diagnosis(
                    "gpu_idle",
                    f"{gpu.name} is idle {1 - gpu.busy_ms / gpu.span_ms:.0%} of the time. For {queued:.0%} of the time "
                    "its next work was already launched: look for a wait on another stream or rank, or for another "
                    "program on the card.",
                )
                return
            continue
        evidence = f"{gpu.name} waits for the host {untraced:.0%} of the time"
        mean_ms = gpu.kernel_ms / gpu.kernel_count
        if gpu.gaps[0].ms > share * gpu.span_ms / 4 or mean_ms > 10 * SHORT_KERNEL_MS:
            cause = f"; in the longest gap, {gpu.gaps[0].ms:,.1f} ms, the host was in {gpu.gaps[0].host}. Start there."
        else:
            bound = "launch-bound" if mean_ms < SHORT_KERNEL_MS else "limited by the host"
            cause = (
                f", and a kernel takes {1000 * mean_ms:.0f} µs on average: the step is {bound}. "
                "Try a larger batch, or compile the step: with CUDA graphs in torch, or XLA in TensorFlow."
            )
        yield Diagnosis("gpu_idle", evidence + cause)
        return


def _synchronisation(seen: TraceEvidence) -> Iterator[Diagnosis]:
    if seen.sync_share > WORTH_SAYING / 2 or seen.syncs_per_step >= 5:
        yield Diagnosis(
            "host_sync",
            f"The host stops to wait for the GPU {seen.syncs_per_step:.3g} time(s) a step, for {seen.sync_share:.1%} "
            f"of it, most in {seen.sync_operator}. After each wait the GPU's queue is empty. Look for .item(), "
            ".cpu(), a tensor in an `if`, or a copy without non_blocking=True.",
        )


def _communication(seen: TraceEvidence) -> Iterator[Diagnosis]:
    gpu = seen.explanation.gpu
    if gpu and gpu.exposed_communication_ms > WORTH_SAYING * gpu.span_ms and not _is_cut(seen):
        yield Diagnosis(
            "exposed_communication",
            f"For {gpu.exposed_communication_ms / gpu.span_ms:.0%} of the time the GPU only communicates; computation "
            f"hides {1 - gpu.exposed_communication_ms / gpu.communication_ms:.0%} of all communication. Check for a "
            "slow rank, then try a larger batch per rank, gradient accumulation or other bucket sizes.",
        )


def _costly_kinds(seen: TraceEvidence) -> Iterator[Diagnosis]:
    found = seen.explanation
    of = "of device time" if found.basis == "device" else "of operator time"
    if _is_much(found, seen.layout_share, WORTH_SAYING):
        text = f"Changing the layout of tensors takes {seen.layout_share:.0%} {of}."
        copies = "for .contiguous() or .reshape() after a permute."
        if any(each.kind == "convolution" for each in found.kinds):
            yield Diagnosis("layout_conversions", text, f"Try {{}}, and look {copies}", (OTHER_LAYOUT,))
        else:
            yield Diagnosis("layout_conversions", text, f"Look {copies}")
    casts_much = _is_much(found, seen.cast_share, WORTH_SAYING)
    if casts_much and not seen.has_16_bit_floats:
        advice = "Look for casts in the step, such as .float(), and keep the data in the model's dtype."
        yield Diagnosis("dtype_conversions", f"Casting tensors takes {seen.cast_share:.0%} {of}.", advice)
    elif casts_much:
        advice = "Mixed precision casts every weight in every step: try a larger batch, compiling, or {}."
        yield Diagnosis(
            "dtype_conversions", f"Casting tensors takes {seen.cast_share:.0%} {of}.", advice, (BF16_WEIGHTS,)
        )
    if _is_much(found, seen.fill_share, FILLING):
        text = f"Deterministic mode fills each new tensor, which takes {seen.fill_share:.0%} {of}."
        advice = "Set torch.utils.deterministic.fill_uninitialized_memory = False. Only code that reads an empty "
        yield Diagnosis("deterministic_fill", text, advice + "tensor needs the fill.")
    # An update of many small operators costs more than their own time.
    update_ms = max(found.phase_ms.get("update", 0), seen.optimizer_share * found.work_ms)
    if seen.optimizer_share > HEAVY_OPTIMIZER and update_ms > WORTH_SAYING * (found.pace_ms or 0):
        text = f"The update takes {seen.optimizer_share:.0%} {of}."
        is_fused = any(re.match(r"aten::_fused_(adam|sgd|adagrad)", operator.name) for operator in found.operators)
        if is_fused or FUSABLE.isdisjoint(seen.optimizers):
            yield Diagnosis("heavy_optimizer", text, "Try a larger batch.")
        else:
            advice = "Try a fused or compiled optimizer (in torch, {}), or a larger batch."
            yield Diagnosis("heavy_optimizer", text, advice, (FUSED_OPTIMIZER,))


def _roofline(seen: TraceEvidence) -> Iterator[Diagnosis]:
    found = seen.explanation
    if not (found.roofline and found.gpu):
        return
    # AMD's matrix cores have other rules.
    rows = [
        row
        for row in found.roofline.operators
        if row.misaligned and re.search("NVIDIA|Tesla", found.devices[0].card or "")
    ]
    if _is_much(found, share := sum(row.to_win_ms for row in rows) / found.work_ms, MISALIGNED):
        size = rows[0].misaligned[-1]
        yield Diagnosis(
            "misaligned_dimensions",
            f"A length of {size:,} in {rows[0].name} is no multiple of 8, which the fastest tensor-core kernels need. "
            f"Such products are {share:.0%} of device time above their floor. If the length is a layer's size or a "
            f"vocabulary's, pad it to {size + -size % 64:,}.",
        )
    light = ("elementwise", "normalization", "reduction", "softmax and loss")
    if (share := sum(each.ms for each in found.kinds if each.kind in light) / found.work_ms) > UNFUSED:
        text = f"Elementwise operators, normalization and reductions take {share:.0%} of device time."
        advice = "Each makes its own pass over memory, and a compiler fuses those that follow each other. Try {}."
        yield Diagnosis("unfused_operators", text, advice, (COMPILE,))


def _graph_breaks(seen: TraceEvidence) -> Iterator[Diagnosis]:
    if seen.resumed_regions:
        yield Diagnosis(
            "graph_breaks",
            f"The compiled model resumes in {seen.resumed_regions} further region(s) after graph breaks, and nothing "
            "is fused across them. Run with TORCH_LOGS=graph_breaks to see where.",
        )


RULES = (_damage, _input, _idle, _communication, _synchronisation, _costly_kinds, _roofline, _graph_breaks)


def stragglers(traces: list[Explanation]) -> Iterator[Diagnosis]:
    """A collective ends for all ranks at once, so the rank that spends least time in them is the one waited for."""
    ranks = {found.rank: (gpu, found.steps) for found in traces if (gpu := found.gpu) and gpu.communication_ms}
    if len(ranks) < max(2, len(traces)) or None in ranks or len({steps for _, steps in ranks.values()}) > 1:
        return
    shares = {rank: gpu.communication_ms / gpu.span_ms for rank, (gpu, _) in ranks.items()}
    last = min(shares, key=shares.__getitem__)
    others = statistics.median(share for rank, share in shares.items() if rank != last)
    if others - shares[last] > WORTH_SAYING:
        yield Diagnosis(
            "straggler",
            f"Rank {last} spends {shares[last]:.0%} of the time in collectives and the others {others:.0%}, so they "
            "wait for it. Compare its trace with another rank's, using --against.",
        )
