"""Find out what a torch loop of the user's own runs with."""

from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler_kit.core.messages import Began
from profiler_kit.runtime.backends.pytorch import process, tracing
from profiler_kit.runtime.backends.pytorch.device import device_of
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.observer import QUEUED, Observer
from profiler_kit.runtime.patching import patch

_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16-true", torch.float16: "fp16-true"}


class TorchObserver(Observer):
    def __init__(self) -> None:
        self._weights: list[torch.Tensor] | None = []
        self._optimizers: list[str] = []
        self._autocast: str | None = None
        self._first_step = ExitStack()
        self._first_step.callback(patch(torch.autocast, "__enter__", self._note_autocast))

    def find_optimizers(self) -> None:
        """For a loop whose updates no other hook reports."""
        hook = torch._disable_dynamo(lambda optimizer, *_: self.note_optimizer(optimizer))
        self._first_step.enter_context(register_optimizer_step_pre_hook(hook))

    def note_optimizer(self, optimizer: Any) -> None:
        self.note_weights([each for group in optimizer.param_groups for each in group["params"]])
        self._optimizers.append(type(optimizer).__name__)

    def note_weights(self, weights: list[torch.Tensor]) -> None:
        if self._weights is not None:
            self._weights += weights

    def _note_autocast(self, original: Any, context: Any) -> Any:
        if context._enabled and context.fast_dtype != torch.float32:
            self._autocast = "bf16" if context.fast_dtype == torch.bfloat16 else "fp16"
        return original(context)

    def close(self) -> None:
        self._first_step.close()
        self._weights = None

    def describe(self, began: Began) -> Device:
        super().describe(began)
        weights, device = self._weights or [], torch.device("cpu")
        self.close()
        if weights:
            device = weights[0].device
            sizes: Counter[torch.dtype] = Counter()
            for weight in weights:
                sizes[weight.dtype] += weight.numel()
            dtype = sizes.most_common(1)[0][0]
            last = any(each.dim() in (4, 5) and each.stride(1) == 1 and not each.is_contiguous() for each in weights)
            began.settings["precision"] = _PRECISIONS.get(dtype, str(dtype))
            began.settings["memory_format"] = "channels_last" if last else "channels_first"
        elif torch.cuda.is_initialized():
            device = torch.device("cuda", torch.cuda.current_device())
        if self._autocast and not began.settings["precision"].endswith("-true"):
            began.settings["precision"] = self._autocast
        began.settings |= {"framework": "torch", "device": str(device), "threads": torch.get_num_threads()}
        began.settings["compile"] = "on" if self.graphs() else "off"
        began.applied |= {"optimizer": self._optimizers[0]} if self._optimizers else {}
        began.environment = process.state()
        began.versions |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
        if dist.is_available() and dist.is_initialized():
            began.world_size = dist.get_world_size()
        if device.type == "cuda":
            began.device_name = torch.cuda.get_device_name(device)
            began.device_memory_bytes = torch.cuda.get_device_properties(device).total_memory
        elif device.type != "cpu":
            began.remarks.append(QUEUED)
        return device_of(device, watched=True)

    graphs = staticmethod(tracing.graphs)
