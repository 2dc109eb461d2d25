"""The rule for batches that are largely padding."""

from collections.abc import Iterator

from profiler_kit.analysis.findings.advice import Diagnosis
from profiler_kit.analysis.findings.evidence import WORTH_SAYING, TimingEvidence, share_of
from profiler_kit.core.measurement import COMPUTE


def padding(seen: TimingEvidence) -> Iterator[Diagnosis]:
    if not (found := seen.raw.padding) or found.skipped or not (step_ms := seen.summary.typical_ms):
        return
    cost = found.share * sum(share_of(seen, phase) for phase in ("forward", "backward", COMPUTE))
    if cost <= WORTH_SAYING:
        return
    said = (
        f"{found.share:.0%} of the tokens are padding. If forward and backward take time in proportion, that is "
        f"{cost * step_ms:,.1f} ms, or {cost:.0%} of the step."
    )
    advice = "Batch sequences of like length together, or pack several into one row."
    if found.beyond_longest > found.share / 4:
        said += (
            f" Padding each batch only to its longest sequence would spare {found.beyond_longest:.0%} of the tokens."
        )
        advice = "" if found.beyond_longest > 0.9 * found.share else f"For the rest, b{advice[1:]}"
    yield Diagnosis("padding", said, advice, place=found.place)
