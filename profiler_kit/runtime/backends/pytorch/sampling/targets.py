"""Find regression targets that a 16-bit output cannot resolve.

No short comparison shows that: the first outputs are far from the targets, where rounding does no harm.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from profiler_kit.core.config import Config
from profiler_kit.runtime import functions, places
from profiler_kit.runtime.backends.pytorch import patches

COARSE = 0.25
"""A spacing above this share of the targets' standard deviation leaves 0.5% of their variance out of reach."""

FEWEST_ROWS, MOST_ROWS, MOST_COLUMNS, MOST_CALLS = 16, 256, 16, 2_000

_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "gaussian_nll_loss")


class Targets:
    def __init__(self, config: Config, undo: ExitStack) -> None:
        self._dtype, self._calls = getattr(torch, config.dtype), 0
        self._rows: dict[tuple[str, int], list[Tensor]] = {}
        self._exact: set[tuple[str, int]] = set()
        """Where the prediction had more bits, as when an offset is added to it in float32."""

        if self._dtype.itemsize < 4:
            # A subtraction begins every regression loss that is written by hand.
            for name in ("Tensor.__sub__", *(f"nn.functional.{each}" for each in _LOSSES)):
                original = patches.get(path := f"torch.{name}")
                undo.callback(patches.patch(path, self._meet))
                # TorchScript compiles this in the wrapper's place.
                patches.get(path).__prepare_scriptable__ = lambda original=original: original

    def _meet(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and self._calls < MOST_CALLS:
            pair = [*args, *(kwargs[name] for name in ("input", "target") if name in kwargs)][:2]
            if all(map(_is_plain, pair)) and sum(each.requires_grad for each in pair) == len(pair) - 1 == 1:
                self._note(*sorted(pair, key=lambda each: each.requires_grad))
        return original(*args, **kwargs)

    def _note(self, target: Tensor, prediction: Tensor) -> None:
        if target.numel() != prediction.numel() or not target.numel() or is_being_traced():
            return
        self._calls += 1
        frame = places.users_frame()
        columns = target.shape[1] if target.dim() == 2 and target.shape[1] <= MOST_COLUMNS else 1
        key = functions.place(frame.f_code.co_filename, frame.f_lineno) if frame else "its loss", columns
        rows, values = target.reshape(-1, columns), prediction.detach()
        self._rows.setdefault(key, []).append(rows[:: (len(rows) // MOST_ROWS) | 1].to("cpu", copy=True).double())
        if not torch.equal(values, values.to(self._dtype).to(values.dtype)):
            self._exact.add(key)

    def doubts(self) -> Iterator[str]:
        for key, rows in self._rows.items():
            for column in () if key in self._exact else torch.cat(rows).T:
                if len(values := column[column.isfinite()]) < FEWEST_ROWS or values.min() == values.max():
                    continue
                size, spread = values.mean().item(), values.std().item()
                spacing = torch.finfo(self._dtype).eps * 2.0 ** (math.frexp(size)[1] - 1) if size else 0.0
                if spacing > COARSE * spread:
                    yield (
                        f"The targets at {key[0]} are near {size:.4g} with a standard deviation of {spread:.2g}, and "
                        f"the model's output in {str(self._dtype).removeprefix('torch.')} has steps of {spacing:.2g} "
                        "there. Subtract the targets' mean, or run the last layer outside autocast."
                    )


def _is_plain(value: Any) -> bool:
    is_dense = type(value) is Tensor and value.layout == torch.strided
    return is_dense and not (value.is_nested or value.is_meta or value.is_complex())


def is_being_traced() -> bool:
    """Whether the code runs for the compiler, `torch.func` or a CUDA graph, where no value can be read."""
    is_captured = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(torch._guards.CompileContext.try_get() or torch._C._functorch.peek_interpreter_stack() or is_captured)
