"""The rules for a script's known mistakes. Each is given only where it costs, with its cost and its place."""

from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import Diagnosis
from profiler_kit.analysis.findings.evidence import TimingEvidence
from profiler_kit.analysis.summary import Summary, blocks_of
from profiler_kit.core.explanations import Finding
from profiler_kit.core.facts import Facts, Place
from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT, Measurement

COSTLY = 0.03
"""Of the step, without the debugging and clean-up in it, which may dwarf another mistake."""

LARGE_GRAPH_BYTES = 16_000_000
LONG_VALIDATION = 0.3

CODES = (
    "anomaly_detection", "gc_in_loop", "empty_cache_in_loop", "deterministic_fill", "hand_written_attention",
    "many_parameter_groups", "validation_with_gradients", "long_validation",
)  # fmt: skip

_TO_USE_THE_KERNEL = {
    None: "Use torch.nn.functional.scaled_dot_product_attention, unless you need the attention weights.",
    "torch": "Call nn.MultiheadAttention with need_weights=False, unless you need the attention weights.",
    "transformers": 'Load the model with attn_implementation="sdpa", and without output_attentions.',
}


def _at(place: Place | None) -> str:
    return f" at {place}" if place else ""


def _cost(ms: float, share: float) -> str:
    return f"{ms:,.{0 if ms >= 10 else 1}f} ms a step, or {share:.0%} of it"


def _share(ms: float, summary: Summary, *phases: str) -> tuple[float, float]:
    """A time that was measured apart, and its share of the step. It is at most that of the phases that hold it."""
    ms = min(ms, sum((summary.phase_ms or {}).get(phase) or 0.0 for phase in phases))
    return ms, ms / (summary.typical_ms or 1.0)


def anomaly_cost(raw: Measurement, summary: Summary) -> tuple[float, float]:
    found = raw.facts.mistakes.anomaly_detection
    return _share(found.stacks_ms + found.checks_ms if found else 0.0, summary, "forward", "backward", "other")


def _is_costly(ms: float, seen: TimingEvidence) -> bool:
    waste_ms = anomaly_cost(seen.raw, seen.summary)[0] + sum(
        clean_up_costs(seen.raw, x)[0] for x in (GC_COLLECT, EMPTY_CACHE)
    )
    step_ms = seen.summary.typical_ms or 0.0
    return ms > COSTLY * max(step_ms - waste_ms, step_ms / 3)


def _anomaly_detection(seen: TimingEvidence) -> Iterator[Diagnosis]:
    found, (ms, share) = seen.raw.facts.mistakes.anomaly_detection, anomaly_cost(seen.raw, seen.summary)
    if found and _is_costly(ms, seen):
        on_gpu = seen.raw.config.device != "cpu"
        waits = f" It also waits for the GPU {found.checks:,} times a step." if on_gpu and found.checks else ""
        said = f"Anomaly detection is switched on{_at(found.place)}, and takes about {_cost(ms, share)}.{waits}"
        yield Diagnosis("anomaly_detection", f"{said} Use it only while you look for a NaN.", place=found.place)


def clean_up_costs(raw: Measurement, function: str) -> tuple[float, float, Place | None]:
    """A function's time in each step, its share of the step, and the place of its costliest call."""
    blocks, by_place = blocks_of(raw), dict[Place | None, float]()
    calls = [call for block in blocks for call in block.calls if call.function == function]
    for call in calls:
        by_place[call.place] = by_place.get(call.place, 0.0) + call.ms
    if sum(call.count for call in calls) < 2:  # One call may be a clean-up after some stage, and not in the loop.
        return 0.0, 0.0, None
    ms, step_ms = sum(by_place.values()), [ms for block in blocks for ms in block.step_ms()]
    return ms / len(step_ms), ms / (sum(step_ms) or 1.0), max(by_place, key=by_place.__getitem__)


def _costly_calls(seen: TimingEvidence, function: str) -> Iterator[tuple[str, Place | None]]:
    """If they cost: the words for where they are and what they take, and the costliest place."""
    ms, share, place = clean_up_costs(seen.raw, function)
    if _is_costly(ms, seen):
        places = {call.place for block in blocks_of(seen.raw) for call in block.calls if call.function == function}
        others = f" and {len(places) - 1} other place(s)" if len(places) > 1 else ""
        yield f"{_at(place)}{others} takes {_cost(ms, share)}", place


def _clean_ups(seen: TimingEvidence) -> Iterator[Diagnosis]:
    for said, place in _costly_calls(seen, GC_COLLECT):
        advice = "Take it out, or call it once an epoch. Python collects by itself, though cycles then live longer."
        yield Diagnosis("gc_in_loop", f"gc.collect(){said}. {advice}", place=place)
    for said, place in _costly_calls(seen, EMPTY_CACHE):
        advice = "Fetching that memory again costs more. Take it out, and torch keeps the memory for the next step."
        yield Diagnosis("empty_cache_in_loop", f"empty_cache(){said}. {advice}", place=place)


def _attention(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (found := seen.raw.facts.mistakes.written_attention):
        return
    ms, share = _share(found.written_ms - found.kernel_ms, seen.summary, "forward", "backward")
    if _is_costly(ms, seen) and found.kernel_ms < 0.8 * found.written_ms:  # A smaller difference may be noise.
        where = f", within {found.library}" if found.library else ""
        advice = _TO_USE_THE_KERNEL.get(found.library, f"Look for an option of {found.library}'s for fused attention.")
        yield Diagnosis(
            "hand_written_attention",
            f"Attention is written out{_at(found.place)}{where}. Timed apart on the same shapes, torch's kernel "
            f"saves about {_cost(ms, share)}. {advice}",
            place=found.place,
        )


def _parameter_groups(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (found := seen.raw.facts.mistakes.parameter_groups):
        return
    ms, share = _share(found.extra_ms, seen.summary, "update")
    if _is_costly(ms, seen):
        yield Diagnosis(
            "many_parameter_groups",
            f"The optimizer{_at(found.place)} has {found.groups:,} parameter groups where {found.distinct:,} would "
            f"do, which takes about {_cost(ms, share)}. Put weights that have the same settings into one group.",
            place=found.place,
        )


def _validation_with_gradients(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if (found := seen.raw.facts.mistakes.validation_pass) and (kept := found.graph_bytes or 0) > LARGE_GRAPH_BYTES:
        yield Diagnosis(
            "validation_with_gradients",
            f"Validation{_at(found.place)} runs with gradients, so each batch keeps {kept / 1e6:,.0f} MB "
            "for a backward that never comes. Put it under torch.no_grad().",
            place=found.place,
        )


def _long_validation(seen: TimingEvidence) -> Iterator[Diagnosis]:
    """Start-up and our own work would hide it in a short run, and not in the real one."""
    if not (wall := seen.raw.wall_s):
        return
    training_s = wall.steps + wall.validation + wall.checkpoints
    if wall.validation > LONG_VALIDATION * training_s and wall.validation > 1:
        place = found.place if (found := seen.raw.facts.mistakes.validation_pass) else None
        yield Diagnosis(
            "long_validation",
            f"Validation{_at(place)} takes {wall.validation:,.1f} s, or {wall.validation / training_s:.0%} of the "
            "training. Validate less often or on fewer samples, or give it larger batches.",
            place=place,
        )


def with_place(finding: Finding, facts: Facts) -> Finding:
    """A trace's finding, with the place that the script's first steps showed."""
    found = facts.mistakes
    if finding.code == "deterministic_fill" and (place := found.deterministic_at):
        said = f"Deterministic mode is switched on at {place}."
    elif finding.code == "host_sync" and found.gpu_waits:
        place = found.gpu_waits[0].place
        said = f"A step waits {', '.join(f'{each.count:,} time(s) at {each.place}' for each in found.gpu_waits)}."
    else:
        return finding
    return Finding(finding.code, f"{finding.message} {said}", place.file, place.line)


RULES = (_anomaly_detection, _clean_ups, _attention, _parameter_groups, _validation_with_gradients, _long_validation)
