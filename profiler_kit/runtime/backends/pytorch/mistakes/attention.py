"""Find attention that is written out as two products with a softmax between, and time it against torch's kernel."""

import itertools
import weakref
from collections import Counter
from typing import Any

import torch
from msgspec import Struct, structs
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.nn.functional import scaled_dot_product_attention

from profiler_kit.core.facts import Attention, Place
from profiler_kit.runtime import functions, places
from profiler_kit.runtime.backends.pytorch.dispatch import in_backward, name_of, without_anomaly_detection
from profiler_kit.runtime.backends.pytorch.mistakes.replay import least_ms

MOST_SHAPES = 4
MOST_SCORES_ON_CPU, MOST_SCORES_ON_GPU = 1 << 22, 1 << 26
"""A larger attention is timed on a part of its batch."""

_COPIES = ("_to_copy", "clone", "_unsafe_view")
_MASKS = ("masked_fill", "where", "add")
_BEFORE_SOFTMAX = (*_COPIES, *_MASKS, "mul", "div", "sub")
_AFTER_SOFTMAX = (*_COPIES, "native_dropout")
"""The kernel can do these and no more. On a CPU, where dropout is a `mul`, it cannot do dropout."""


class _AttentionShape(Struct, frozen=True):
    batch: int
    queries: int
    keys: int
    width: int
    dtype: torch.dtype
    device: torch.device
    trains: bool
    mask: str | None
    """The operator that applied one."""

    value_width: int = 0


class _Scores(Struct, frozen=True):
    shape: _AttentionShape
    softmax: tuple[Place | None, str | None] | None = None
    """Once they have been through it: its place, and the library that called it."""


class AttentionFinder:
    def __init__(self) -> None:
        self._scores: weakref.WeakKeyDictionary[Any, _Scores] = weakref.WeakKeyDictionary()
        """By storage, which a tensor's views share."""

        self._found: Counter[_Scores] = Counter()

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        """An operator of the counted step."""
        is_product = (name := name_of(func)) in ("bmm", "baddbmm")
        output = output[0] if name == "native_dropout" else output
        if not (is_product or self._scores) or not _is_plain(output) or in_backward():
            return
        if is_product:
            self._product(args[-2], args[-1], output, mask="add" if name == "baddbmm" else None)
            return
        tensors = list(filter(_is_plain, args))
        given = next((each for each in tensors if each.untyped_storage() in self._scores), None)
        if given is None or output.numel() != given.numel():
            return
        scores, name = self._scores[given.untyped_storage()], name.removesuffix("_")
        is_alone = not any(each.requires_grad for each in tensors if each is not given)  # Unlike with a learned bias.
        if name == "_softmax" and not scores.softmax and args[1] % given.dim() == given.dim() - 1:
            self._scores[output.untyped_storage()] = structs.replace(scores, softmax=_caller())
        elif is_alone and name in (_AFTER_SOFTMAX if scores.softmax else _BEFORE_SOFTMAX):
            shape = structs.replace(scores.shape, mask=name if name in _MASKS else scores.shape.mask)
            self._scores[output.untyped_storage()] = structs.replace(scores, shape=shape)

    def _product(self, left: Tensor, right: Tensor, output: Tensor, *, mask: str | None) -> None:
        scores = self._scores.get(left.untyped_storage()) if _is_plain(left) else None
        if (
            scores
            and scores.softmax
            and tuple(left.shape) == (scores.shape.batch, scores.shape.queries, scores.shape.keys)
        ):
            self._found[structs.replace(scores, shape=structs.replace(scores.shape, value_width=right.shape[-1]))] += 1
        elif output.is_floating_point() and output.numel():
            batch, queries, keys = output.shape
            trains = left.requires_grad or right.requires_grad
            shape = _AttentionShape(batch, queries, keys, left.shape[-1], output.dtype, output.device, trains, mask)
            self._scores[output.untyped_storage()] = _Scores(shape)

    def found(self) -> Attention | None:
        """Call it outside the counted step. It times the largest few."""
        largest = sorted(self._found.items(), key=lambda each: -each[1] * _size(each[0].shape))[:MOST_SHAPES]
        if not largest:
            return None
        written_ms = kernel_ms = 0.0
        for scores, calls in largest:
            written, kernel = _time_both(scores.shape)
            written_ms, kernel_ms = written_ms + calls * written, kernel_ms + calls * kernel
        place, library = largest[0][0].softmax or (None, None)
        return Attention(place, sum(calls for _, calls in largest), round(written_ms, 3), round(kernel_ms, 3), library)


def _is_plain(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _size(shape: _AttentionShape) -> int:
    return shape.batch * shape.queries * shape.keys


def _caller() -> tuple[Place | None, str | None]:
    user = places.users_frame()
    for frame in itertools.takewhile(lambda each: each is not user, functions.frames()):
        if frame.f_code.co_name == "multi_head_attention_forward":
            return places.of_call(user), "torch"
        if "-packages" in frame.f_code.co_filename and places.package_of(frame) not in ("torch", "profiler_kit"):
            return places.of_call(user), places.package_of(frame)
    return places.of_call(user), None


def _time_both(shape: _AttentionShape) -> tuple[float, float]:
    """Forward and backward, written out and with the kernel. The tensors are our own, and nothing random is drawn."""
    # On a GPU at most half, so that the scores fit into the memory that the step has freed.
    most = MOST_SCORES_ON_CPU if shape.device.type == "cpu" else min(MOST_SCORES_ON_GPU, _size(shape) // 2)
    batch = max(1, min(shape.batch, most // (shape.queries * shape.keys)))

    def made(rows: int, width: int, trains: bool = shape.trains) -> Tensor:
        return torch.full((batch, 1, rows, width), 0.1, dtype=shape.dtype, device=shape.device, requires_grad=trains)

    def written() -> Tensor:
        scores = query @ key.transpose(-1, -2) * shape.width**-0.5
        if mask is not None:
            scores = scores + mask if shape.mask == "add" else scores.masked_fill(mask < 0, -1e4)
        return scores.softmax(-1) @ value

    def kernel() -> Tensor:
        return scaled_dot_product_attention(query, key, value, mask)

    def both_passes(attend: Any) -> None:
        output = attend()
        if shape.trains:  # Not through torch.autograd, whose backward has our hooks around it.
            inputs = query, key, value
            _engine_run_backward((output,), (gradient,), False, False, inputs, True, accumulate_grad=False)

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(shape.device.type, enabled=False),
        without_anomaly_detection(),
    ):
        query, key = made(shape.queries, shape.width), made(shape.keys, shape.width)
        value, gradient = made(shape.keys, shape.value_width), made(shape.queries, shape.value_width, False)
        mask = made(1, shape.keys, False) if shape.mask else None
        written_ms = least_ms(lambda: both_passes(written), shape.device)
        kernel_ms = least_ms(lambda: both_passes(kernel), shape.device)
    return written_ms * shape.batch / batch, kernel_ms * shape.batch / batch
