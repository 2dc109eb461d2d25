"""torch in the user's process: what the loop runs with, its GPU's events, and its profiler."""

import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_pre_hook

from profiler_kit.core.messages import Began, Trace
from profiler_kit.runtime.backends.torch_tracing import Recording, module_ranges
from profiler_kit.runtime.drivers.runtime import QUEUED, NoTrace, PhaseRanges, Runtime, Tracer
from profiler_kit.runtime.patching import patch

_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16-true", torch.float16: "fp16-true"}


class TorchRuntime(Runtime):
    def __init__(self) -> None:
        super().__init__()
        self.device = torch.device("cpu")
        self.tracing_itself = False
        self._weights: list[torch.Tensor] | None = []
        self._optimizers: list[str] = []
        self._autocast: str | None = None
        self._counters: Any = None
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

    def describe(self, began: Began) -> None:
        super().describe(began)
        weights = self._weights or []
        self.close()
        if weights:
            self.device = weights[0].device
            sizes: Counter[torch.dtype] = Counter()
            for weight in weights:
                sizes[weight.dtype] += weight.numel()
            dtype = sizes.most_common(1)[0][0]
            last = any(each.dim() in (4, 5) and each.stride(1) == 1 and not each.is_contiguous() for each in weights)
            began.settings["precision"] = _PRECISIONS.get(dtype, str(dtype))
            began.settings["memory_format"] = "channels_last" if last else "channels_first"
        elif torch.cuda.is_initialized():
            self.device = torch.device("cuda", torch.cuda.current_device())
        if self._autocast and not began.settings["precision"].endswith("-true"):
            began.settings["precision"] = self._autocast
        began.settings |= {"framework": "torch", "device": str(self.device), "threads": torch.get_num_threads()}
        began.settings["compile"] = "on" if self.graphs() else "off"
        began.applied |= {"optimizer": self._optimizers[0]} if self._optimizers else {}
        began.environment |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
        if dist.is_available() and dist.is_initialized():
            began.world_size = dist.get_world_size()
        if self.device.type == "cuda":
            self.on_gpu, self.new_event = True, self._recorded_event
            began.device_name = torch.cuda.get_device_name(self.device)
        elif self.device.type != "cpu":
            began.remarks.append(QUEUED)

    def _recorded_event(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self.device))
        return event

    def graphs(self) -> int:
        if self._counters is None:
            self._counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
        return 0 if self._counters is None else self._counters["stats"].get("unique_graphs", 0)

    def peak_memory(self) -> tuple[int | None, int | None]:
        if not self.on_gpu:
            return None, None
        return torch.cuda.max_memory_allocated(self.device), torch.cuda.max_memory_reserved(self.device)

    def tracer(self, request: Trace) -> Tracer:
        if torch.autograd._profiler_enabled():
            raise NoTrace("another profiler was running, and torch allows one at a time")
        return _Tracer(self, request)


class _Tracer:
    def __init__(self, runtime: TorchRuntime, request: Trace) -> None:
        self.steps = 1 + request.steps
        self._runtime, self._request = runtime, request
        self._running = ExitStack()
        self.enter = PhaseRanges(torch.profiler.record_function).enter

    def start(self) -> None:
        with self._quietly():
            # A CPU's allocator complains, on the script's stderr, of each block that outlives the trace.
            self._recording = Recording(self._runtime.device, self._request, memory=self._runtime.on_gpu)
            self._running.enter_context(self._recording)
        # Hooks would have a graph compiled again.
        self._forget = None if self._runtime.graphs() else self._running.enter_context(module_ranges(None))

    def step(self) -> None:
        if self._forget:  # The trace may have begun inside the model, whose layers then passed for models.
            self._forget()
            self._forget = None
        with self._quietly():
            self._recording.step()

    def stop(self) -> None:
        self.enter("")
        with self._quietly():
            self._running.close()

    def save(self) -> None:
        self._recording.save()

    @contextmanager
    def _quietly(self) -> Iterator[None]:
        """The profiler announces its stages on stderr, which is the script's."""
        sys.stderr.flush()
        stderr, self._runtime.tracing_itself = os.dup(2), True
        try:
            with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):
                os.dup2(nowhere.fileno(), 2)
                yield
        finally:
            self._runtime.tracing_itself = False
            os.dup2(stderr, 2)
            os.close(stderr)
