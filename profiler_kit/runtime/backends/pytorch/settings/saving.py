"""Let a script save what it could save alone, though its model is now channels_last.

`Module.state_dict` is left as it is: scripts write through its tensors, to update an average, so no copies may take
their place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.patching import patch

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_FIND_TIED_WEIGHTS = ("safetensors.torch", "transformers.modeling_utils", "huggingface_hub.serialization._torch")
"""Each has an `_end_ptr` that takes a flat view of a tensor."""


def allow_channels_last(is_converted: Callable[[Tensor], bool]) -> None:
    """Patch what saves weights. `is_converted` says whether profkit has changed a weight's layout."""
    patches.on_import("safetensors.torch", _patch_safetensors)
    for name in _FIND_TIED_WEIGHTS:
        patches.on_import(name, lambda it: hasattr(it, "_end_ptr") and patch(it, "_end_ptr", _end_pointer))
    for owner in ("torch.nn.utils", "torch.nn.utils.convert_parameters"):
        patches.patch(f"{owner}.parameters_to_vector", lambda run, parameters: run(map(_contiguous, parameters)))
    # Many writers take an array's memory as it lies, and would save its values in the wrong order.
    patches.patch("torch.Tensor.numpy", lambda run, tensor, **options: run(_contiguous(tensor), **options))
    patches.patch("torch.optim.Optimizer.state_dict", partial(_optimizer_state, is_converted))


def _patch_safetensors(module: Any) -> None:
    for name in ("save", "save_file"):
        patch(module, name, _save)


def _save(original: Function, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(tensors, dict):  # The copies are made on the host, since a GPU may be full.
        tensors = {name: it.cpu().contiguous() if _is_reordered(it) else it for name, it in tensors.items()}
    return original(tensors, *args, **kwargs)


def _end_pointer(original: Function, tensor: Tensor) -> Any:
    return original(tensor.as_strided((tensor.numel(),), (1,)) if _is_reordered(tensor) else tensor)


def _optimizer_state(is_converted: Callable[[Tensor], bool], original: Function, optimizer: Any) -> Any:
    """The state in the script's own layout. Resumed from another without profkit, a fused update would be wrong."""
    saved = original(optimizer)
    states = (state for weight, state in optimizer.state.items() if isinstance(weight, Tensor) and is_converted(weight))
    converted = set(map(id, states))
    for key, state in saved.get("state", {}).items():
        if id(state) in converted and isinstance(state, dict):
            saved["state"][key] = {name: _contiguous(value) for name, value in state.items()}
    return saved


def _is_reordered(value: Any) -> bool:
    if not (isinstance(value, Tensor) and value.layout == torch.strided and value.dim() in CHANNELS_LAST):
        return False
    return not value.is_contiguous() and value.is_contiguous(memory_format=CHANNELS_LAST[value.dim()])


def _contiguous(value: Any) -> Any:
    return value.contiguous() if _is_reordered(value) else value
