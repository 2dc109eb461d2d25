"""Take a step on fake tensors, which have a shape and no storage."""

import os
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import torch
from msgspec import structs
from torch import Tensor, nn
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.core.messages import Predicted
from profiler_kit.core.workload import Workload
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends import take_step
from profiler_kit.runtime.backends.pytorch import cuda_autocast, cuda_kernels, nest, patches, tensor_memory
from profiler_kit.runtime.backends.pytorch.dispatch import name_of
from profiler_kit.runtime.backends.pytorch.settings import checkpointing

SMALL_BYTES, REAL_BYTES = 8 << 20, 256 << 20
_READS_VALUES = (
    fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException, GuardOnDataDependentSymNode,
)  # fmt: skip


class _SmallStayReal(TorchDispatchMode):
    """Keeps small tensors real, since builders and samplers read values, such as dropout rates from `linspace`."""

    def __init__(self) -> None:
        super().__init__()
        self.building, self._left = True, REAL_BYTES

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented
        inputs = nest.tensors((args, kwargs))
        # A small tensor may have been expanded to the batch, as a mask is.
        is_large = not self.building and any(each.numel() > SMALL_BYTES for each in inputs)
        if (
            is_large
            or any(isinstance(each, FakeTensor) for each in inputs)
            or not (self.building or inputs or name == "arange")
        ):
            return func(*args, **kwargs)
        if not inputs:
            made = func(*args, **kwargs)
            size = sum(each.nbytes for each in nest.tensors(made))
            if size > min(SMALL_BYTES, self._left) or (name == "empty" and made.dim()):
                return made
            self._left -= size
        elif not self.building and (name.startswith("new_") or name.endswith("_like")):
            return func(*args, **kwargs)  # The step may write fake values into it.
        with unset_fake_temporarily():
            return func(*args, **kwargs)


def predict(backend: Any, build: Callable[[Config], Workload], config: Config) -> Predicted:
    """Predict a step's memory. It leaves torch unfit for anything else, so the process must end afterwards."""
    if config.memory_format == "mkldnn":
        raise Unsupported("Tensors in the mkldnn layout cannot be predicted. Try channels_last.")
    process_bytes, on_gpu = psutil.Process(os.getpid()).memory_info().rss, config.device.startswith("cuda")
    ranks = config.ranks if config.sharding == "fsdp" else 1
    plain = structs.replace(config, device="cpu", compile="off", threads=1, ranks=ranks, workers=None)
    backend.configure(structs.replace(plain, workers=0), None)
    patches.require(patches.PREDICTION)
    _allow_fake_weights()
    if on_gpu:
        cuda_autocast.install()
        cuda_kernels.install()
    if ranks > 1:
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        patches.patch(
            "torch.distributed.tensor._sharding_prop.ShardingPropagator._propagate_tensor_meta_non_cached", _unseen
        )
    try:
        with FakeTensorMode(allow_non_fake_inputs=True), _SmallStayReal() as mode:
            step = backend.prepare(build(plain), plain)
            mode.building = False
            tracker = _step(step, config, on_gpu=on_gpu)
    except Exception as error:
        if not (cause := _value_read(error)):
            raise
        raise Unsupported(
            f"The model reads a tensor's values{_where(cause)}, as .item(), an `if` or a boolean mask does, and a "
            "prediction has only shapes. `profkit run` measures its memory."
        ) from error
    memory, why = tracker.memory()
    if why:
        raise Unsupported(why)
    memory.predicted = True
    notes = list(checkpointing.verify(config, Facts()))
    if config.compiles:
        notes.append("This is the eager step. Compiling often lowers the activations.")
    return Predicted(memory, tracker.allocations.levels(), notes, process_bytes)


def _unseen(original: Any, *args: Any) -> Any:
    """Run outside all dispatch modes. A DTensor infers shapes on fake tensors, which would count as the step's."""
    with _disable_current_modes():
        return original(*args)


def _step(step: Any, config: Config, *, on_gpu: bool) -> tensor_memory.TensorTracker:
    phases = ["forward"]
    tracker: tensor_memory.TensorTracker
    step.scaler = None  # It reads values, and holds only a number.
    for group in getattr(getattr(step, "optimizer", None), "param_groups", ()) if on_gpu else ():
        if "foreach" in group and group["foreach"] is None and not group.get("fused"):
            group["foreach"] = True  # A GPU's default, which has temporaries for all weights at once.
    with step.following(phases) as tracker:
        if config.ranks > 1 and config.sharding == "ddp":
            buckets = [torch.empty_like(each) for each in step.trained]  # DistributedDataParallel's.
            tracker.hold(buckets)
        with tracker:
            take_step(step, min(config.accumulate, 2), phases.append)
    tracker.allocations.settle()
    return tracker


def _allow_fake_weights() -> None:
    def new_parameter(original: Any, kind: type, data: Tensor | None = None, requires_grad: bool = True) -> Any:
        if type(data) is Tensor and data.is_floating_point() and data.dim():
            data = torch.empty(data.shape, dtype=data.dtype)
        return original(kind, data, requires_grad)

    def convert(module: nn.Module, change: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`Module._apply` without swapping tensors, which fake ones do not allow."""
        for each in module.modules() if recurse else [module]:
            for weight in each.parameters(recurse=False):
                weight.data = change(weight.data)
            each._buffers.update({name: change(buffer) for name, buffer in each._buffers.items() if buffer is not None})
        return module

    patches.replace("torch.nn.Parameter.__new__", staticmethod(partial(new_parameter, nn.Parameter.__new__)))
    patches.replace("torch.nn.Module._apply", convert)
    # It draws until all values are within its bounds.
    patches.replace("torch.nn.init._no_grad_trunc_normal_", lambda tensor, *_, **__: tensor)


def _value_read(error: BaseException | None) -> BaseException | None:
    while error and not (isinstance(error, _READS_VALUES) or "FakeTensor" in str(error) or "subclasses" in str(error)):
        error = error.__cause__ or error.__context__
    return error


def _where(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    theirs = [
        each for each in frames if not each[0].startswith((functions.OURS, os.path.dirname(torch.__file__) + os.sep))
    ]
    return f" at {functions.place(*theirs[-1])}" if theirs else ""
