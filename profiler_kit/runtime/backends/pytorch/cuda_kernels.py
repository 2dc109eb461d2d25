"""Make attention and dropout on fake CPU tensors keep for backward what their CUDA kernels keep."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from profiler_kit.runtime.backends.pytorch import patches

aten = torch.ops.aten

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_ALIGNMENT_BYTES = 16
_libraries: list[torch.library.Library] = []


def install() -> None:
    """Replace dropout and attention, for the rest of the process."""
    patches.patch("torch.nn.functional.dropout", _dropout)
    # As a kernel, so that it comes after autocast.
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    library.impl("scaled_dot_product_attention", _attention, "AutogradCPU")


def _dropout(original: Any, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """CUDA's mask has one byte for each element."""
    is_fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if is_fused else original(input, p, training, inplace)


def attention_kernel(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool) -> str:
    """`flash`, `efficient` or `math`, on an A100 or later. torch's own choice needs the card to be there."""
    inputs = query, key, value
    if any(each.dim() != 4 or each.stride(-1) != 1 or each.shape[0] != query.shape[0] for each in inputs):
        return "math"
    widths = {each.shape[-1] for each in inputs}
    fits_flash = query.dtype in _HALVES and len(widths) == 1 and max(widths) <= _WIDEST_FLASH_HEAD
    is_plain = mask is None and not (is_causal and query.shape[-2] != key.shape[-2])
    if cuda.flash_sdp_enabled() and fits_flash and is_plain:
        return "flash"
    is_aligned = all(width * query.itemsize % _ALIGNMENT_BYTES == 0 for width in widths)
    takes_heads = key.shape[1] == query.shape[1] or torch.__version__ >= "2.14"
    if cuda.mem_efficient_sdp_enabled() and query.dtype != torch.float64 and is_aligned and takes_heads:
        return "efficient"
    return "math"


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    kernel, mask = attention_kernel(query, key, value, attn_mask, is_causal), attn_mask
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.empty_like(mask, dtype=query.dtype)  # torch makes it a bias to add.
    if kernel == "math":
        return aten._scaled_dot_product_attention_math(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if kernel == "flash":
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if mask is not None:
        if short := -mask.shape[-1] % 8:  # The kernel needs aligned rows, which takes a copy.
            mask = F.pad(mask, (0, short))[..., :-short]
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    trains = torch.is_grad_enabled()
    return aten._scaled_dot_product_efficient_attention(query, key, value, mask, trains, dropout_p, is_causal)[0]
