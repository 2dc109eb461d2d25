"""Judge whether a config's loaders give what the baseline's do: which samples, how often, and with which labels."""

import math
from collections import Counter

from profiler_kit.core.measurement import Numerics
from profiler_kit.core.training_sample import SampledEpoch, SampledLoader

Sample = tuple[int, ...]

_SHARED_FILE = "The workers share the offset of a file that was opened before they began. Open it in each worker."
_NOT_SHARDED = "Each worker reads the stream for itself. Share it out by torch.utils.data.get_worker_info()."
_OWN_COPY = "Each worker has its own copy of the dataset. Look for state that changes as it is read."


def judge(reference: list[SampledLoader], variant: list[SampledLoader]) -> Numerics:
    """The first loader that differs, or else the first of which that cannot be told."""
    if [each.dataset for each in reference] != [each.dataset for each in variant]:
        return Numerics(ok=None, message="It made other loaders than the baseline, so their data cannot be compared.")
    found = [each for pair in zip(reference, variant, strict=True) if (each := _judge_loader(*pair))]
    return next((each for each in found if each.ok is False), found[0] if found else Numerics(ok=True))


def _judge_loader(reference: SampledLoader, variant: SampledLoader) -> Numerics | None:
    def verdict(ok: bool | None, what: str, cause: str) -> Numerics:
        kind = "persistent worker" if variant.is_persistent else "worker"
        lead = f"With {variant.workers} {kind}{'s' * (variant.workers != 1)} on {variant.dataset},"
        return Numerics(ok=ok, message=f"{lead} {what}. {cause}".strip(), data_differs=ok is False)

    is_stale = variant.changed and not reference.changed
    shares_file = variant.shares_file and not reference.shares_file
    stale = (
        f"The training changes {variant.changed}, and the workers keep the copy that they began with. "
        "Keep it in shared memory, or use no workers that outlive the change."
    )
    cause = _SHARED_FILE if shares_file else stale if is_stale else ""
    pairs = list(zip(reference.epochs, variant.epochs, strict=False))
    if reference.is_stream and variant.workers != reference.workers:
        slack = max(reference.dropped, variant.dropped) + variant.workers + reference.workers + 1
        differences = [each for pair in pairs if (each := _as_sets(*pair, slack))]
        if differences:
            ok, what = next((each for each in differences if each[0] is False), differences[0])
            return verdict(False if cause else ok, what, cause or (_NOT_SHARDED if ok is False else ""))
        if _repeats_order(variant) and not _repeats_order(reference):
            return verdict(False, "the second epoch came in the order of the first", _OWN_COPY)
    elif difference := _in_order(pairs):
        return verdict(False, difference, cause or _OWN_COPY)
    if name := _repeated_generator(reference, variant):
        cure = "Give each worker its own seed in each epoch, such as get_worker_info().seed."
        return verdict(False, f"the draws of {name} repeat: workers begin with the same state of it", cure)
    if is_stale and variant.is_stream:  # A map's samples are compared one by one, and a stream's cannot be.
        return verdict(False, "what the training adds or changes never reaches the samples", stale)
    if cause:
        return verdict(None, "the samples that were compared agree, but later ones may not", cause)
    if bool(reference.workers) != bool(variant.workers) and (
        read := reference.read_elsewhere or variant.read_elsewhere
    ):
        cure = "A worker changes only its own copy. Keep it in shared memory, or work it out in the loop."
        return verdict(None, f"the samples agree, but fetching changes {read}", cure)
    return None


def _samples(epoch: SampledEpoch) -> list[Sample]:
    return [sample for batch in epoch.batches for sample in batch.samples]


def _in_order(pairs: list[tuple[SampledEpoch, SampledEpoch]]) -> str | None:
    batches = [pair for ours, theirs in pairs for pair in zip(ours.batches, theirs.batches, strict=False)]
    samples = [pair for ours, theirs in batches for pair in zip(ours.samples, theirs.samples, strict=False)]
    if wrong := [(ours, theirs) for ours, theirs in samples if ours != theirs]:
        relabelled = sum(any(a == b for a, b in zip(*pair, strict=False)) for pair in wrong)
        how = "came with another input or label" if relabelled > len(wrong) / 2 else "were not the baseline's"
        later = "" if _in_order(pairs[:1] if pairs[1:] else []) or not pairs[1:] else ", from the second epoch on"
        return f"{len(wrong):,} of {len(samples):,} samples {how}{later}"
    if count := sum(ours.checksum != theirs.checksum for ours, theirs in batches):
        return f"{count:,} of {len(batches):,} batches were collated to other values"
    for ours, theirs in pairs:
        shorter = min(ours, theirs, key=lambda epoch: len(epoch.batches))
        if shorter.ended and len(ours.batches) != len(theirs.batches):
            return f"an epoch had {len(theirs.batches):,} batches, where the baseline's had {len(ours.batches):,}"
    return None


def _as_sets(reference: SampledEpoch, variant: SampledEpoch, slack: int) -> tuple[bool | None, str] | None:
    """`slack` samples may differ: those that `drop_last` drops, and each worker's first, which has its own draws."""
    ours, theirs = _samples(reference), _samples(variant)
    count = min(len(ours), len(theirs))
    if ours[:count] == theirs[:count] and (len(ours) == len(theirs) or not (reference.ended or variant.ended)):
        return None
    is_whole = reference.ended and variant.ended
    if (reference.ended and len(theirs) > len(ours) + slack) or (variant.ended and len(ours) > len(theirs) + slack):
        more = ["" if each.ended else "at least " for each in (variant, reference)]
        said = f"an epoch had {more[0]}{len(theirs):,} samples, where the baseline's had {more[1]}{len(ours):,}"
        return False, said
    repeats = [count - len(set(each[:count])) for each in (ours, theirs)]
    # Where the stream has repeats of its own, another part of it has a few more or fewer by chance.
    if repeats[1] - repeats[0] > slack + (
        0 if is_whole else 0.02 * count + 3 * math.sqrt(min(repeats[0], count - repeats[0]))
    ):
        return False, f"{repeats[1]:,} of {count:,} samples were repeats, against {repeats[0]:,} in the baseline"
    known, inputs = set(ours), Counter(sample[:1] for sample in set(ours))
    shared = [sample for sample in theirs if inputs[sample[:1]] == 1]
    if (relabelled := sum(sample not in known for sample in shared)) > slack + (0 if is_whole else len(shared) / 10):
        return False, f"{relabelled:,} of {len(theirs):,} samples came with another label"
    if reference.ended and (unknown := sum(sample not in known for sample in theirs)) > slack:
        # Packing tokens into blocks, for one, gives other samples for each way of sharing a stream out.
        return None, f"{unknown:,} of {len(theirs):,} samples were none of the baseline's"
    if is_whole and (missing := (Counter(ours) - Counter(theirs)).total()) > slack:
        return False, f"{missing:,} of {len(ours):,} samples never came"
    return None


def _repeats_order(loader: SampledLoader) -> bool:
    first, second = [*map(_samples, loader.epochs), [], []][:2]
    count = min(len(first), len(second))
    return count > 0 and first[:count] == second[:count]


def _repeated_generator(reference: SampledLoader, variant: SampledLoader) -> str | None:
    """One that repeats where the baseline's does not. A fault that the script has anyway is no difference."""
    ours, theirs = [
        {name for (name, _), count in Counter(x.generators).items() if count > 1} for x in (reference, variant)
    ]
    return min(theirs - ours, default=None)
