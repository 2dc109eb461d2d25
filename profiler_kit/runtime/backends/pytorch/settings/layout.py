"""The transform for `--memory-format`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.utils.mkldnn
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts, Recipe

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def check_supported(config: Config) -> None:
    if config.memory_format == "mkldnn":
        if config.device != "cpu" or not torch.backends.mkldnn.is_available():
            raise Unsupported("The mkldnn layout needs a CPU and a torch built with oneDNN.")
        if config.compile != "off":
            raise Unsupported("torch.compile cannot trace mkldnn tensors. Try channels_last.")


def apply(config: Config, parts: Parts, may_move: Callable[[Tensor], bool] = lambda weight: True) -> None:
    if config.memory_format == "mkldnn":
        parts.model = _in_mkldnn(parts.model, config)
        return
    ranks, last = _ranks(parts.model), config.memory_format == "channels_last"

    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dim() not in ranks or tensor.layout != torch.strided:
            return tensor
        return tensor.to(memory_format=CHANNELS_LAST[tensor.dim()]) if last else tensor.contiguous()

    # All are copied first, so that a failure, such as a full GPU, leaves the model as it was.
    for parameter, data in [(each, change(each.data)) for each in parts.model.parameters() if may_move(each)]:
        parameter.data = data
    parts.batch_changes.append(change)


def _ranks(model: nn.Module) -> list[int]:
    """`Module.to(memory_format=...)` fails on a mix of 2-D and 3-D convolutions, so we go by each tensor's rank.

    A rank that no weight has is not an image or a volume: [B, T, C, H, W] is a series.
    """
    return sorted({parameter.dim() for parameter in model.parameters()} & CHANNELS_LAST.keys())


def write(config: Config, recipe: Recipe) -> None:
    layouts = [CHANNELS_LAST[rank] for rank in _ranks(recipe.model)] if config.memory_format == "channels_last" else []
    if len(layouts) == 1:
        recipe.before.append(f"model = model.to(memory_format={layouts[0]})")
        recipe.each_step.append(f"inputs = inputs.to(memory_format={layouts[0]})")
    elif layouts:
        recipe.before += [
            f"layouts = {CHANNELS_LAST}",
            "for weight in model.parameters():",
            "    if weight.dim() in layouts:",
            "        weight.data = weight.data.to(memory_format=layouts[weight.dim()])",
        ]
        recipe.each_step.append("inputs = inputs.to(memory_format=layouts[inputs.dim()])")
    elif config.memory_format == "mkldnn":
        dtype = f"torch.{config.dtype}" if config.inference else ""
        if config.inference:
            recipe.before += ["from torch.utils.mkldnn import to_mkldnn", f"model = to_mkldnn(model.eval(), {dtype})"]
        recipe.each_step.append(f"inputs = inputs.to_mkldnn({dtype})")


def users_model(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, _Blocked) else model


def _in_mkldnn(model: nn.Module, config: Config) -> nn.Module:
    if config.inference:
        model = torch.utils.mkldnn.to_mkldnn(model, getattr(torch, config.dtype))

    def enter(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dim() < 2:
            return tensor
        # Prepacked layers are outside autocast, so their input is cast here.
        return tensor.to_mkldnn(getattr(torch, config.dtype)) if config.inference else tensor.to_mkldnn()

    def leave(tensor: Tensor) -> Tensor:
        return tensor.to_dense() if tensor.is_mkldnn else tensor

    return _Blocked(model, enter, leave)


class _Blocked(nn.Module):
    """Runs a model in oneDNN's blocked layout, and gives dense outputs, which is all that losses take."""

    def __init__(self, model: nn.Module, enter: Any, leave: Any) -> None:
        super().__init__()
        self.model, self.enter, self.leave = model, enter, leave
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = nest.map_tensors(self.enter, (args, kwargs))
        return nest.map_tensors(self.leave, self.model(*args, **kwargs))
