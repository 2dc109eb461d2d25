"""Sample a script's first step for the numerical check: its losses, its models' outputs and its gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from msgspec import structs
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.messages import Sampled
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.backends.pytorch.numerics import mantissa_bits, rounded
from profiler_kit.runtime.backends.pytorch.settings import switches
from profiler_kit.runtime.patching import patch

Function = Callable[..., Any]

SAMPLE_SIZE = 4096
MOST_OUTPUTS = 64
_MANTISSA_BITS = {torch.bfloat16: 7, torch.float16: 10}
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")


class FirstStep:
    def __init__(self, config: Config, rounded_to: int) -> None:
        """With `rounded_to`, this is the control, whose weights and inputs have only so many bits."""
        self._config, self._rounded_to = config, rounded_to
        self._measures: dict[str, list[bytes]] = {"loss": [], "outputs": [], "gradients": []}
        self._draws_numbers = self._in_backward = self._waited = False
        self._dtypes: set[torch.dtype] = set()
        """Those of the autocasts that were entered."""

        patch(torch.autograd, "_engine_run_backward", self._backward)
        patch(torch.autocast, "__enter__", self._note_autocast)
        # Another layout, precision or compiler draws other masks from the same seed.
        for name in _DROPOUTS:
            setattr(F, name, lambda input, *_, **__: input)
        if config.compiles:
            from torch._inductor import config as inductor

            inductor.fallback_random = True

    def attach(self, models: Models) -> None:
        self._models = models
        models.on_new.append(self._adopt)
        models.inspect = self._call

    def _adopt(self, model: Model, module: nn.Module) -> None:
        self._models.found_late |= any(map(nn.parameter.is_lazy, module.parameters()))
        for layer in module.modules():
            if isinstance(layer, nn.Dropout):
                layer.p = 0.0  # Attention kernels take it from there, or from one of the numbers below.
            for name in ("dropout", "attention_dropout", "attn_dropout", "dropout_p", "dropout_prob"):
                if isinstance(vars(layer).get(name), float):
                    setattr(layer, name, 0.0)
        for weight in module.parameters() if self._rounded_to else ():
            if not nn.parameter.is_lazy(weight):
                weight.data.copy_(rounded(weight.data, self._rounded_to))

    def _call(self, model: Model, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if "cudnn.benchmark" not in switches.given(self._config):
            torch.backends.cudnn.benchmark = False  # Its search may end on other kernels in each run.
        if self._rounded_to:
            args, kwargs = nest.map_tensors(self._round, (args, kwargs))
        before = _generators()
        output = call(*args, **kwargs)
        self._draws_numbers |= before != _generators()
        kept = self._measures["outputs"]
        if (torch.is_grad_enabled() or self._models.steps.inference) and len(kept) < MOST_OUTPUTS:
            kept += map(_sample, nest.floating(output))
        return output

    def _note_autocast(self, original: Function, context: Any) -> Any:
        if context._enabled:
            self._dtypes.add(context.fast_dtype)
        return original(context)

    def _round(self, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.layout != torch.strided:
            return tensor
        return tensor + (rounded(tensor.detach(), self._rounded_to) - tensor.detach()).nan_to_num()

    def _backward(self, original: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._models.running:
            return original(outputs, *args, **kwargs)
        self._in_backward = True
        try:
            gradients = original(outputs, *args, **kwargs)
        finally:
            self._in_backward = False
        self._measures["loss"] += [_sample(each) for each in outputs if isinstance(each, Tensor) and each.numel() == 1]
        weights = [each.grad for each in self._weights() if each.grad is not None]
        self._measures["gradients"] = [_sample(each) for each in weights or gradients or () if each is not None]
        return gradients

    def _weights(self) -> list[Tensor]:
        modules = [module for model in self._models.known.values() if (module := model.module()) is not None]
        return [each for module in modules for each in module.parameters()]

    def sample(self) -> Sampled | None:
        """A model that was found only within its first call ran that as written. So its second step is the one."""
        if self._models.found_late and not self._waited:
            self._waited, self._measures = True, {name: [] for name in self._measures}
            return None
        device = next((str(each.device) for each in self._weights()), "cpu")
        # The script's own autocast or weights may be coarser than anything that the config asks for.
        own = [_MANTISSA_BITS[x] for x in self._dtypes | {x.dtype for x in self._weights()} if x in _MANTISSA_BITS]
        bits = min([mantissa_bits(structs.replace(self._config, device=device), switches.read()), *own])
        return Sampled(self._measures, bits, self._draws_numbers)


def _generators() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]


def _sample(tensor: Tensor) -> bytes:
    """Evenly spread values, scaled so that their norm stands for the whole tensor's."""
    values = getattr(tensor, "_local_tensor", tensor).detach().to_dense().flatten()
    stride = (values.numel() // SAMPLE_SIZE) | 1  # Odd, so that it does not keep to one column.
    return (values[::stride].to("cpu", torch.float32) * math.sqrt(stride)).numpy().tobytes()
