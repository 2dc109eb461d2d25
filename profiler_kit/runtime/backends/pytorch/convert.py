"""Put a workload's model and batch on the device, in the config's precision, layout and compile mode."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch._functorch.config
import torch.utils.mkldnn
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.workloads import forward_of

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


def dtype_of(config: Config) -> torch.dtype:
    return DTYPES.get(config.precision.removesuffix("-true"), torch.float32)


def uses_cuda_graphs(config: Config) -> bool:
    return config.device.startswith("cuda") and config.compile in ("reduce-overhead", "max-autotune")


def autocast(config: Config) -> AbstractContextManager[Any]:
    if config.precision not in DTYPES:
        return nullcontext()
    return torch.autocast(torch.device(config.device).type, dtype=DTYPES[config.precision])


def check_supported(config: Config) -> None:
    device = torch.device(config.device)
    checks.check_supported(config)
    if config.memory_format == "mkldnn":
        if device.type != "cpu" or not torch.backends.mkldnn.is_available():
            raise Unsupported("The mkldnn layout needs a CPU and a torch built with oneDNN.")
        if config.compile != "off":
            raise Unsupported("torch.compile cannot trace mkldnn tensors. Try channels_last.")
    emulated = device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)
    if emulated and dtype_of(config) == torch.bfloat16:
        raise Unsupported("This GPU has no bfloat16 arithmetic. Try fp16.")


def place(workload: Workload, config: Config) -> tuple[nn.Module, Any]:
    """The model and batch on the device, with every lazy parameter made."""
    device = torch.device(config.device)
    model = workload.model.to(device).train(not config.inference)
    batch = nest.map_tensors(lambda tensor: tensor.to(device), workload.batch)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            forward_of(workload, inference=config.inference)(model, batch)
    return model, batch


def convert(model: nn.Module, batch: Any, config: Config) -> tuple[nn.Module, Any]:
    """Changes the model in place. Integer tensors, such as token ids, keep their type."""
    change = converter(model, config)
    if config.precision.endswith("-true"):
        model.to(dtype_of(config))
    batch = nest.map_tensors(change, batch)
    if config.memory_format == "mkldnn":
        return _in_mkldnn(model, config), batch
    for parameter in model.parameters():
        parameter.data = change(parameter.data)
    return model, batch


def converter(model: nn.Module, config: Config) -> Callable[[Tensor], Tensor]:
    """What gives a tensor the config's precision and layout."""
    # `Module.to(memory_format=...)` fails on a mix of 2-D and 3-D convolutions, so go by each tensor's
    # rank. A rank that no weight has is not an image or a volume: [B, T, C, H, W] is a series.
    ranks = {parameter.dim() for parameter in model.parameters()} & CHANNELS_LAST.keys()
    last = config.memory_format == "channels_last"

    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        if config.precision.endswith("-true"):
            tensor = tensor.to(dtype_of(config))
        if tensor.dim() not in ranks or tensor.layout != torch.strided or config.memory_format == "mkldnn":
            return tensor
        return tensor.to(memory_format=CHANNELS_LAST[tensor.dim()]) if last else tensor.contiguous()

    return change


def compiled(model: nn.Module, config: Config) -> Any:
    if config.compile == "off":
        return model
    # Backward runs outside autocast, as in eager mode; the compiler assumes otherwise unless told.
    torch._functorch.config.backward_pass_autocast = "off"
    return torch.compile(model, mode=None if config.compile == "on" else config.compile)


def users_model(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, _Blocked) else model


def _in_mkldnn(model: nn.Module, config: Config) -> nn.Module:
    if config.inference:
        model = torch.utils.mkldnn.to_mkldnn(model, dtype_of(config))

    def enter(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dim() < 2:
            return tensor
        # Prepacked layers are outside autocast, so their input is cast here.
        return tensor.to_mkldnn(dtype_of(config)) if config.inference else tensor.to_mkldnn()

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
