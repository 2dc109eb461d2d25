"""Make autocast on the CPU cast what it casts on CUDA, for a prediction that has no card.

CUDA's keeps softmax, norms and upsampling in float32, and the CPU's does not. Backward cannot run on fake CUDA
tensors without a card. So each call is first made on stand-ins that claim to be CUDA tensors, which shows what torch's
own kernel does to the arguments. The same is then done to the tensors on the CPU.
"""

import warnings
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from profiler_kit.runtime.backends.pytorch import patches

_CUDA = torch.device("cuda", 0)
_libraries: list[torch.library.Library] = []
"""Kernels are registered for as long as their library lives."""

_cast_weights: dict[Tensor, Tensor] = {}
"""Autocast casts a weight once, however often it is used."""


class _Reached(Exception):
    """Holds the operator and the arguments that autocast passed on."""


class _CudaStandIn(Tensor):
    source: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, source: Tensor, dtype: torch.dtype | None = None) -> Any:
        empty = torch.empty(source.shape, dtype=dtype or source.dtype, device="meta")
        made: Any = Tensor._make_subclass(cls, empty, dispatch_device=True, device_for_backend_keys=_CUDA)
        made.source = source
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return _CUDA
        if func is torch.ops.aten.to.dtype:
            return cls(args[0].source, args[1])
        raise _Reached(func, args, kwargs or {})


def install() -> None:
    """Give the CPU's autocast CUDA's rules, for the rest of the process."""
    on_cpu, on_cuda = map(torch._C._dispatch_get_registrations_for_dispatch_key, ("AutocastCPU", "AutocastCUDA"))
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # That kernels are replaced.
        # oneDNN's recurrent layer takes the place of cuDNN's, and has the same rule.
        for name in (each for each in {*on_cpu, *on_cuda} if each.startswith("aten::") and "mkldnn" not in each):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = partial(_call, operator) if name in on_cuda else torch.library.fallthrough_kernel
            library.impl(operator, kernel, "AutocastCPU")
    patches.patch("torch.clear_autocast_cache", _clear_cache)
    patches.patch("torch.autocast.__init__", _on_the_cpu)


def _clear_cache(original: Any) -> None:
    _cast_weights.clear()
    original()


def _on_the_cpu(original: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
    """A model's own `autocast("cuda", enabled=False)` must reach the tensors that stand for CUDA's."""
    original(context, "cpu" if device_type == "cuda" else device_type, dtype, *args, **kwargs)


def _call(operator: Any, *args: Any, **kwargs: Any) -> Any:
    with _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCPU)):
        operator, args, kwargs = _as_on_cuda(operator, args, kwargs)
        args, kwargs = tree_map_only(_CudaStandIn, _cast, (args, kwargs))
        return operator(*args, **kwargs)


def _as_on_cuda(operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    torch.set_autocast_dtype("cuda", torch.get_autocast_dtype("cpu"))
    # In inference mode, an operator reaches the stand-ins whole, and not as those that it is made of.
    with _disable_current_modes(), torch.inference_mode():
        stand_in_args, stand_in_kwargs = tree_map_only(Tensor, _CudaStandIn, (args, kwargs))
        torch._C.set_autocast_enabled("cuda", True)
        try:
            operator(*stand_in_args, **stand_in_kwargs)
        except _Reached as reached:
            return reached.args
        finally:
            torch._C.set_autocast_enabled("cuda", False)
    return operator, args, kwargs


def _cast(stand_in: _CudaStandIn) -> Tensor:
    tensor, dtype = stand_in.source, stand_in.dtype
    is_weight = tensor.requires_grad and tensor.is_leaf and tensor.dtype == torch.float32
    if not (is_weight and dtype != tensor.dtype and torch.is_autocast_cache_enabled()):
        return tensor.to(dtype)
    if tensor not in _cast_weights:
        _cast_weights[tensor] = tensor.to(dtype)
    return _cast_weights[tensor]
