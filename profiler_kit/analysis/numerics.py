"""Judge whether a config trains what the baseline does, from a short sample of each training.

No fixed threshold works: sound bf16 gradients of ResNet-50 can be almost unrelated to fp32's, and the gap grows with
each update. So a control sets the tolerance: the baseline, disturbed by as much rounding as the config has. A sound
config errs about as much as the control, and a broken one far more.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec import structs

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Compared, Numerics
from profiler_kit.core.training_sample import Kind, TrainingSample

ROOM = 4.0
"""How many times the control's error a sound config may have."""

BLIND = 0.9
"""A limit above this would pass a result of all zeros, whose relative error is 1."""

NOISE = 0.5
"""Where the control errs by more, a tensor's updates are mostly rounding. They then only must not stop."""

NEGLIGIBLE = 1e-5
"""A gradient this much smaller than the others is rounding alone, as that of a bias before BatchNorm is.

Adam scales it up to a full update in a random direction, so such values are left out.
"""

FLIPS = 2
"""Adam's first updates follow a gradient's sign, which 16-bit rounding flips here and there. So many are forgiven."""

SMALL_GRADIENT = 0.25
"""In 16 bits, a gradient below this share of its tensor's median may well have the other sign, so it is left out."""

UNSTABLE = 0.05
"""Where the control's loss is off by this much, the training is unstable: it magnifies any rounding."""

WORSE_LOSS = 0.5
"""How much higher the last losses may be, whatever the control's are."""

FEW_VALUES = 32
"""The relative error of fewer values is too noisy to be judged by itself."""

TOO_SENSITIVE = (
    "Rounding alone changes the baseline's results so much that a fault could hide in it, or it is not repeatable, "
    "as with a seed taken from the clock."
)

Arrays = list[np.ndarray]

_CAUSES: dict[Kind, str] = {
    "weights": "",
    "buffers": "Look for a buffer that is updated twice, or in a narrower dtype.",
    "copies": "Look for a copy or a view of the weights that no longer follows them.",
    "attributes": "Look for state that forward changes, and that is no buffer.",
}


def judge(reference: TrainingSample, control: TrainingSample, variant: TrainingSample) -> Numerics:
    """Of the first step and the updates. With the reference as its own control, the limits are the narrowest."""
    found = _first_step(reference, control, variant)
    found.compared = compared = Compared(first_step=True)
    if not found.ok:
        return found
    if (variant.steps, variant.raised) != (reference.steps, reference.raised):
        ended = f"raised {variant.raised}" if variant.raised else "ended"
        said = f"It {ended} after {variant.steps} steps, where the baseline took {reference.steps}."
        return structs.replace(found, ok=None, message=said)
    stable = _stable_steps(reference, control)
    moves: list[_Move] = []
    for step in sorted(reference.states.keys() - {0}):
        changes = dict(_changes((reference, control, variant), step))
        judged = list(_moves(changes, variant.bits, step, is_stable=step <= stable))
        moves += judged
        if step <= stable and 2 * len(judged) >= len(changes):
            kinds = {each.kind for each in reference.states[step].values()} - {"attributes"}
            compared.updates, compared.state = step, sorted(kinds, reverse=True)
    worst = max(moves, key=lambda move: move.error / move.limit, default=None)
    if wrong := [move for move in moves if move.error > move.limit]:
        wrong = [move for move in wrong if move.step == wrong[0].step]
        worst = max(wrong, key=lambda move: move.error / move.limit)
        found = structs.replace(found, ok=False, message=_describe_move(worst, len(wrong) - 1))
        if variant.skipped_updates != reference.skipped_updates:
            said = f"Its gradient scaler skipped {variant.skipped_updates} of {variant.steps} updates."
            found = structs.replace(found, ok=None, message=f"{said} So they cannot be compared with the baseline's.")
    elif worse := _worse_loss(reference, variant):
        # If the control's is as bad, the cause may be the precision itself, or a training that any change sends astray.
        is_unclear = stable < reference.steps or _worse_loss(reference, control)
        found = structs.replace(found, ok=None if is_unclear else False, message=worse)
    elif compared.updates < max(reference.states, default=0):
        said = "Later updates were not compared, since rounding alone changes them too much."
        found.message = f"{found.message} {said}".strip()
    if not worst:
        return found
    errors = found.errors | {"updates": worst.error if math.isfinite(worst.error) else None}
    return structs.replace(found, errors=errors, limits=found.limits | {"updates": worst.limit})


def likely_cause(config: Config) -> str:
    """Of a difference in the first step or the updates, with its cure."""
    applies = {
        "Large or finely spaced values, such as positions, need float32: compute them outside autocast.": (
            config.dtype != "float32"
        ),
        "In channels_last, reshape() of a weight gives a copy. Write to the weight itself.": (
            config.memory_format == "channels_last"
        ),
        "Each block runs twice. Move counters and Python's random draws out of the blocks.": (
            config.checkpointing == "on"
        ),
        "Look for side effects in forward, and keep them out with torch.compiler.disable.": config.compiles,
        "A fused update goes by memory order. Give each gradient the strides of its weight.": (
            str(config.optimizer).endswith("fused")
        ),
    }
    causes = [cause for cause, is_given in applies.items() if is_given]
    return causes[0] if len(causes) == 1 else "Try its settings one at a time to find the cause."


def _stable_steps(reference: TrainingSample, control: TrainingSample) -> int:
    """How many updates can be compared. The step at which two unstable runs part is luck, so it is half as many."""
    ours, theirs = np.array(reference.losses), np.array(control.losses)
    if not ours.size or ours.size != theirs.size:
        return reference.steps
    with np.errstate(all="ignore"):
        parted = np.abs(theirs - ours) > UNSTABLE * np.maximum(np.abs(ours), max(abs(ours[0]), np.median(np.abs(ours))))
    if not parted.any():
        return reference.steps
    return max(1, math.ceil((parted.argmax() + 1) * reference.steps / ours.size) // 2)


def _worse_loss(reference: TrainingSample, other: TrainingSample) -> str | None:
    """The control cannot show a precision that is too coarse for the task, since it is just as coarse."""
    count = len(reference.losses) // 3
    if not count or len(other.losses) != len(reference.losses) or other.skipped_updates != reference.skipped_updates:
        return None
    ours, theirs = np.array(reference.losses[-count:]), np.array(other.losses[-count:])
    # A loss that has all but vanished, as on one batch that is learned by heart, may well double.
    allowed = max(WORSE_LOSS * np.abs(ours).mean(), 0.02 * abs(reference.losses[0]))
    if not np.median(theirs - ours) > allowed:
        return None
    return f"After {other.steps} updates its loss was {theirs.mean():.3g}, and the baseline's {ours.mean():.3g}."


def _array(values: bytes) -> np.ndarray:
    return np.frombuffer(values, np.float32).astype(np.float64)


def _norm(arrays: Arrays) -> float:
    return math.sqrt(sum(np.square(array).sum() for array in arrays))


def _error(reference: Arrays, other: Arrays) -> float:
    if [array.shape for array in reference] != [array.shape for array in other]:
        return math.inf
    with np.errstate(all="ignore"):
        # A mask leaves the same infinities in both.
        distance = _norm([np.where(a == b, 0.0, a - b) for a, b in zip(reference, other, strict=True)])
    size = _norm([array[np.isfinite(array)] for array in reference])
    return distance / (size or 1.0) if math.isfinite(distance) else math.inf


def _first_step(*samples: TrainingSample) -> Numerics:
    reference, control, variant = [
        {name: list(map(_array, parts)) for name, parts in each.first_step.items()} for each in samples
    ]
    if any(np.isnan(array).any() for name in ("loss", "outputs") for array in reference.get(name, [])):
        return Numerics(ok=None, message="The baseline itself gives values that are not finite in its first step.")
    # A gradient scaler's first steps overflow by design.
    overflows = not all(np.isfinite(array).all() for array in reference.get("gradients", []))
    names = [
        name for name, arrays in reference.items() if _norm(arrays) > 0 and not (overflows and name == "gradients")
    ]
    errors = {name: _error(reference[name], variant.get(name, [])) for name in names}
    rounding = {name: _error(reference[name], control.get(name, [])) for name in names}
    tolerances = {name: max(rounding[name], 2.0 ** -(samples[2].bits - 1)) for name in names}
    # A scalar's control error is noisy, so the loss uses the outputs' tolerance. And a gradient jumps when rounding
    # flips a ReLU, which the control may have escaped: its error goes as the square root.
    forward = max((tolerances[name] for name in names if name != "gradients"), default=0.0)
    if sum(array.size for array in reference.get("outputs", [])) < 16 and "outputs" in names:
        tolerances["outputs"] = max(forward, tolerances.get("gradients", 4 * forward))
    if "loss" in names:
        tolerances["loss"] = max(forward, tolerances.get("outputs", tolerances.get("gradients", 0.0)))
    if "gradients" in names:
        tolerances["gradients"] = max(tolerances["gradients"], math.sqrt(forward) / 2)
    limits = {name: ROOM * tolerances[name] for name in names}

    beyond = [name for name in names if not errors[name] <= limits[name]]
    blind = [name for name in names if not limits[name] < BLIND]
    if beyond:
        said = "; ".join(_describe(name, errors[name], limits[name]) for name in beyond)
        ok, message = False, f"In the first step: {said}."
    elif not names:
        ok, message = None, "Its first step showed no output, loss or gradient to compare."
    elif not set(names) - set(blind) - ({"loss"} if blind else set()) or ("gradients" in blind and "loss" in blind):
        ok, message = None, TOO_SENSITIVE
    else:
        ok, message = True, f"Rounding alone hides any fault in the first {' and '.join(blind)}." if blind else ""
    return Numerics(
        ok=ok,
        message=message,
        errors={name: error if math.isfinite(error) else None for name, error in errors.items()},
        limits={name: limit for name, limit in limits.items() if math.isfinite(limit)},
    )


def _describe(name: str, error: float, limit: float) -> str:
    if not math.isfinite(error):
        return f"{name} not finite, or of another shape"
    return f"{name} off by {error:.1%}, where rounding explains {limit:.2%}"


class _Move(NamedTuple):
    """How far one tensor's change over some steps is from the baseline's, relative to that."""

    name: str
    kind: Kind
    step: int
    error: float
    limit: float
    size: float
    """Of its change, over the baseline's."""


class _TensorUpdate(NamedTuple):
    kind: Kind
    reference: np.ndarray
    control: np.ndarray
    variant: np.ndarray
    resolution: float
    """What storing the tensor in its dtype may have cost."""

    least_size: float
    """An attribute may hold the latest step's result, whose change can be near zero by chance."""


def _changes(samples: tuple[TrainingSample, ...], step: int) -> Iterator[tuple[str, _TensorUpdate]]:
    """Each tensor that all three have, since the first step at which they had it."""

    def values(name: str, step: int) -> Arrays | None:
        found = [each.states.get(step, {}).get(name) for each in samples]
        arrays = [_array(each.values) for each in found if each]
        return arrays if len(arrays) == len(samples) and len({each.size for each in arrays}) == 1 else None

    gradients = [_array(each.gradient) for each in samples[0].states[step].values() if each.gradient]
    sizes = [each.max() for each in gradients if each.any()]
    negligible = NEGLIGIBLE * float(np.median(sizes)) if sizes else 0.0
    earlier = sorted(each for each in samples[0].states if each < step)
    for name, tensor in samples[0].states[step].items():
        before, after = next(filter(None, (values(name, each) for each in earlier)), None), values(name, step)
        if before and after and before[0].size == after[0].size:
            known = np.isfinite(before[0]) & np.isfinite(after[0])
            if (gradient := _array(tensor.gradient)).any() and gradient.shape == known.shape:
                known &= gradient > max(negligible, NEGLIGIBLE * gradient.max())
                if samples[2].bits < 16 and known.any():
                    known &= gradient > SMALL_GRADIENT * np.median(gradient[known])
            with np.errstate(all="ignore"):
                reference, control, variant = ((a - b)[known] for a, b in zip(after, before, strict=True))
            if reference.any() or variant.any():
                size = _norm([after[0][known]])
                least = size if tensor.kind == "attributes" else 0.0
                yield name, _TensorUpdate(tensor.kind, reference, control, variant, 2 * tensor.epsilon * size, least)


def _usual_change(changes: dict[str, _TensorUpdate]) -> float:
    """Of one value of a weight."""
    weights = [each.reference for each in changes.values() if each.kind == "weights" and each.reference.any()]
    return float(np.median([_norm([x]) / math.sqrt(np.count_nonzero(x)) for x in weights])) if weights else 0.0


def _change_error(change: _TensorUpdate, other: np.ndarray, usual: float, bits: int) -> float:
    size, count = _norm([change.reference]), max(np.count_nonzero(change.reference), np.count_nonzero(other))
    is_updated, size = change.kind in ("weights", "copies"), max(size, change.least_size)
    if is_updated and count < FEW_VALUES:  # Such a change may be near zero by chance.
        size = max(size, usual * math.sqrt(count))
    gaps = np.sort(np.abs(other - change.reference))
    if not np.isfinite(gaps).all():
        return math.inf
    distance = _norm([gaps[:-FLIPS] if is_updated and bits < 16 else gaps])
    return max(0.0, distance - change.resolution) / (size or _norm([other]) or 1.0)


def _control_errors(changes: dict[str, _TensorUpdate], bits: int) -> tuple[dict[str, float], dict[Kind, float]]:
    """For each tensor, and the median for each kind."""
    usual = _usual_change(changes)
    rounding = {name: _change_error(change, change.control, usual, bits) for name, change in changes.items()}
    by_kind = {kind: [rounding[name] for name, each in changes.items() if each.kind == kind] for kind in _CAUSES}
    return rounding, {kind: float(np.median(errors)) for kind, errors in by_kind.items() if errors}


def _moves(changes: dict[str, _TensorUpdate], bits: int, step: int, *, is_stable: bool) -> Iterator[_Move]:
    """Of each tensor that can be judged."""
    usual, (rounding, pooled) = _usual_change(changes), _control_errors(changes, bits)
    least = 2.0 ** (-(bits - 1) / 2) / 2  # As for the first step's gradients.
    for name, change in changes.items():
        # In the first step, the weights' updates have not yet reached the buffers.
        inherited = 0.0 if change.kind == "buffers" and step == 1 else pooled.get("weights", 0.0)
        tolerance = max(rounding[name], pooled[change.kind], inherited, least)
        sizes = [_norm([each]) for each in (change.reference, change.control, change.variant)]
        found, size = _change_error(change, change.variant, usual, bits), sizes[2] / sizes[0] if sizes[0] else math.inf
        if (
            not sizes[2]
            and min(sizes[:2]) > ROOM * change.resolution
            and np.count_nonzero(change.reference) >= FEW_VALUES
        ):
            if rounding[name] < 1:
                yield _Move(name, change.kind, step, 1.0, min(BLIND, ROOM * tolerance), size)
        elif (is_stable and tolerance < NOISE) or (math.isinf(found) and math.isfinite(tolerance)):
            yield _Move(name, change.kind, step, found, ROOM * tolerance, size)


def _describe_move(move: _Move, others: int) -> str:
    if not math.isfinite(move.error):
        what = "was not finite"
    elif move.size == 0:
        what = "had not changed, where the baseline's had"
    elif math.isinf(move.size):
        what = "had changed, where the baseline's had not"
    elif not 2 / 3 < move.size < 1.5:
        what = f"had changed {move.size:.2g} times as much as the baseline's"
    else:
        what = f"had changed in another way: off by {move.error:.0%}, where rounding explains {move.limit:.1%}"
    more = f" {others} other tensor{'s' * (others > 1)} differed too." if others else ""
    return f"After {move.step} update{'s' * (move.step > 1)}, {move.name} {what}.{more} {_CAUSES[move.kind]}".strip()
