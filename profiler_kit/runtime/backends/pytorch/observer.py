"""Find out what a torch loop of the user's own runs with."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from profiler_kit.core.messages import Started
from profiler_kit.runtime.backends.pytorch import patches, script_counts, tracing
from profiler_kit.runtime.backends.pytorch.device import device_of
from profiler_kit.runtime.backends.pytorch.settings import denormals
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.observer import QUEUED, Observer
from profiler_kit.runtime.faults import observing

if TYPE_CHECKING:
    from profiler_kit.runtime.backends.pytorch.counted_step import CountedStep

SEARCH_IN_PEAK = (
    "With cudnn.benchmark, the peak memory may be that of cuDNN's search in the first step: resetting it would change "
    "what your own code reads. The peak of tensors leaves the search out."
)
_PRECISIONS = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16-true", torch.float16: "fp16-true"}


class TorchObserver(Observer):
    is_watched = True

    def __init__(self) -> None:
        self._weights: list[torch.Tensor] | None = []
        self._optimizers: list[str] = []
        self._autocast: str | None = None
        self._trains_under_autocast = False
        self._device = torch.device("cpu")
        self._counted: CountedStep | None = None
        self._first_counted: CountedStep | None = None
        self._packs = False
        # Weakly, so that a script can still free its model.
        self._trained: list[weakref.ref[torch.Tensor]] = []
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()
        self._early_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._trained_sizes: dict[int, int] = {}
        self.state: Callable[[], Iterable[torch.Tensor]] | None = None
        """The optimizer's, where that is not torch's."""

        self._compiled_before = not script_counts.follow_graphs()
        self._first_step = ExitStack()
        self._first_step.callback(patches.patch("torch.autocast.__enter__", observing(self._note_autocast)))

    def find_optimizers(self) -> None:
        """Hook the optimizers' first steps, in a loop whose updates no other hook reports."""
        self._first_step.enter_context(patches.before_any_update(self.note_optimizer))

    def note_optimizer(self, optimizer: Any) -> None:
        self.note_weights([each for group in optimizer.param_groups for each in group["params"]])
        self._stepped.add(optimizer)
        # A later optimizer of other weights is another training, as in a second fold.
        own = (id(each) for group in optimizer.param_groups for each in group["params"])
        if not self._first_counted or not self._trained_sizes.keys().isdisjoint(own):
            self._early_optimizers.add(optimizer)
            self.trained_parameters()  # At once, since a GAN's loop may freeze each model in turn.
        self._optimizers.append(type(optimizer).__name__)

    def note_weights(self, weights: list[torch.Tensor]) -> None:
        if self._weights is not None:
            self._weights += weights
            self._trained += map(weakref.ref, weights)

    def trained_parameters(self) -> int | None:
        weights = [each for x in self._early_optimizers for group in x.param_groups for each in group["params"]]
        if not self._optimizers:
            weights = [weight for each in self._trained if (weight := each()) is not None]
        is_lazy = torch.nn.parameter.is_lazy
        self._trained_sizes |= {id(each): each.numel() for each in weights if each.requires_grad and not is_lazy(each)}
        return sum(self._trained_sizes.values()) or None

    def _note_autocast(self, original: Any, context: Any) -> Any:
        if context._enabled and context.fast_dtype != torch.float32:
            self._autocast = "bf16" if context.fast_dtype == torch.bfloat16 else "fp16"
            self._trains_under_autocast |= torch.is_grad_enabled()
        return original(context)

    def close(self) -> None:
        self._first_step.close()
        self._weights = None
        self.stop_counting()

    def start_counting(self, started: Started, phase: Callable[[], str]) -> bool:
        from profiler_kit.runtime.backends.pytorch import tensor_memory
        from profiler_kit.runtime.backends.pytorch.counted_step import CountedStep

        def weights() -> list[torch.Tensor]:
            return [weight for each in self._trained if (weight := each()) is not None]

        state = self.state or (lambda: tensor_memory.optimizer_state(self._stepped))
        tracker, compiled = tensor_memory.TensorTracker(self._device, weights, state, phase), bool(self.graphs())
        is_observed = torch._C._len_torch_dispatch_stack() or torch.autograd._profiler_enabled()
        why = "The loop runs under a profiler or a dispatch mode of its own." if is_observed else None
        if self._compiled_before:
            why = "Code was compiled before profkit began, and its FLOPs cannot be counted."
        if compiled and not script_counts.RUNS_COMPILED_CODE:
            why = "Counting the FLOPs of compiled code needs a newer torch."
        if why:
            started.tensor_memory = tracker.unfollowed(None)
            started.unavailable = {"mfu": why, "tensor_memory": tensor_memory.COMPILED if compiled else why}
        else:
            self._counted = CountedStep(tracker, phase, compiled=compiled)
        return not why

    count_again = start_counting

    def discard_flop_count(self) -> None:
        if self._counted:
            self._counted.spoil()

    def stop_counting(self) -> bool:
        return not self._counted or self._counted.stop()

    def add_counts(self, started: Started) -> bool:
        if self._counted and self._counted.spoilt:
            self._counted = None
        if self._counted:
            self._counted.add_to(started)
            self._first_counted = self._first_counted or self._counted
            self._packs |= self._counted.counts.packs_sequences
        return bool(self._counted)

    def kept(self) -> str | None:
        return self._first_counted.tracker.kept() if self._first_counted else None

    def describe(self, started: Started) -> Device:
        super().describe(started)
        weights = self._weights or []
        device = _where_it_computes(weights)
        self.close()
        if weights := [each for each in weights if each.device == device] or weights:
            sizes: Counter[torch.dtype] = Counter()
            for weight in weights:
                sizes[weight.dtype] += weight.numel()
            dtype = sizes.most_common(1)[0][0]
            last = any(each.dim() in (4, 5) and each.stride(1) == 1 and not each.is_contiguous() for each in weights)
            started.settings.precision = _PRECISIONS.get(dtype, str(dtype))
            started.settings.memory_format = "channels_last" if last else "channels_first"
        if self._autocast and not started.settings.precision.endswith("-true"):
            started.settings.precision = self._autocast
        name = str(device) if device.type != "mps" else "mps"  # There is only one, and --device calls it that.
        started.settings.framework, started.settings.device, started.settings.threads = (
            "torch",
            name,
            torch.get_num_threads(),
        )
        started.settings.compile = "on" if self.graphs() else "off"
        if self._optimizers:
            started.facts.optimizer = self._optimizers[0]
        started.environment = denormals.environment()
        started.versions |= {"torch": str(torch.__version__), "cuda": torch.version.cuda}
        if dist.is_available() and dist.is_initialized():
            started.world_size = dist.get_world_size()
        if device.type == "cuda":
            started.device_name = torch.cuda.get_device_name(device)
            started.device_memory_bytes = torch.cuda.get_device_properties(device).total_memory
            if torch.backends.cudnn.benchmark and self.is_watched:
                started.remarks.append(SEARCH_IN_PEAK)
        elif device.type != "cpu":
            started.remarks.append(QUEUED)
        self._device = device
        return device_of(device, watched=True)

    graphs = staticmethod(tracing.graphs)


def _where_it_computes(weights: list[torch.Tensor]) -> torch.device:
    """The training's device. Weights on the CPU may be an offloaded optimizer's, or on the card only while in use."""
    if found := next((each.device for each in weights if each.device.type != "cpu"), None):
        return found
    largest_bytes = max((each.numel() * 2 for each in weights), default=0)  # The copy may be in half precision.
    if torch.cuda.is_initialized() and torch.cuda.max_memory_allocated() >= largest_bytes:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")
