"""Tensors on the card. They are CPU tensors whose storage the allocator holds, and that say so to Python.

A dispatch mode below all others sees each operator: it places the outputs, and makes the host wait where CUDA would.
"""

import threading

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import COPY_BYTES_PER_S, streams
from simulated_gpu.allocator import allocator
from simulated_gpu.streams import DEVICE

aten, Base, CPU = torch.ops.aten, torch._C.TensorBase, torch.device("cpu")

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# Inference mode hands these over whole.
_TAKEN_APART = {aten.to, aten.item, aten.is_nonzero, aten.pin_memory}
# Only these refuse a host tensor. Others may get one from torch's own C++, which believes that all are the CPU's.
_ONE_DEVICE = {aten.addmm, aten.mm, aten.convolution, aten.embedding, aten.linear, aten.conv2d}
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

state = threading.local()
"""`compiling`: the compiler is shown CPU tensors. `in_graph`: a compiled graph runs, wholly on the card."""


def has_storage(tensor):
    return not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python) and (
        Base.is_cpu.__get__(tensor) and tensor.layout == torch.strided and torch._C._has_storage(tensor)
    )


def on_card(tensor):
    with torch._C.DisableTorchFunction():
        if not has_storage(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            return False
        return allocator.holds(tensor.untyped_storage())


def tensors_in(values):
    for each in values:
        if isinstance(each, Tensor):
            yield each
        elif isinstance(each, list | tuple):
            yield from tensors_in(each)


def not_compiled(function):
    """Dynamo would compile a Python function that stands in for one of torch's C++."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


class Operators(TorchDispatchMode):
    supports_higher_order_operators = True
    is_infra_mode = classmethod(lambda cls: True)
    _should_skip_dynamo = classmethod(lambda cls: False)  # That would import the compiler.

    @not_compiled
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE):
            return func(*args, **kwargs or {})
        if types and any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        kwargs, packet = dict(kwargs or {}), getattr(func, "overloadpacket", None)
        if packet is None:
            return func(*args, **kwargs)
        if packet in _TAKEN_APART:
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        if packet is aten.is_pinned:
            return _is_pinned(args[0])
        if packet is aten._pin_memory:
            return _pinned(args[0].clone())
        if packet is aten.record_stream:
            return None
        return _run(func, packet, args, kwargs)


def _run(func, packet, args, kwargs):
    inputs = list(tensors_in((*args, *kwargs.values())))
    placed = [on_card(each) for each in inputs]
    to_card, device = any(placed) or getattr(state, "in_graph", False), kwargs.get("device")
    if device is not None and device.type == "cuda":
        if device.index:
            raise RuntimeError("CUDA error: invalid device ordinal")
        to_card, kwargs["device"] = True, CPU
    elif device is not None and (device != CPU or (inputs and "layout" not in kwargs)):
        to_card = False  # torch's C++ names the CPU for "where the input is", and always names the layout with it.
    if pins := kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if not to_card:
        return _pinned(func(*args, **kwargs)) if pins else func(*args, **kwargs)

    torch.cuda._lazy_init()
    stream = streams.current()
    if packet is aten.copy_ and placed[0] != placed[1] and torch._C._current_graph_task_id() == -1:
        _copy(args[placed[0]], non_blocking=any(args[2:]) or kwargs.get("non_blocking"))
        to_card = placed[0]
    elif packet is aten._to_copy and not placed[0]:
        _copy(args[0], kwargs.get("non_blocking"))
    elif _READS_VALUES.intersection(func.tags) and (packet is not aten.index or _has_mask(inputs[1:])):
        stream.synchronize()
    elif packet in _ONE_DEVICE and not all(placed) and _is_eager_forward(inputs):
        raise RuntimeError("Expected all tensors to be on the same device, but found at least two: cuda:0 and cpu!")
    elif not func.is_view:
        stream.launch()
    output = stream.capture.record(func, args, kwargs) if stream.capture else func(*args, **kwargs)
    for each in tensors_in([output]) if to_card else ():
        if has_storage(each) and not (func.is_view and not placed[0]):
            allocator.add(each.untyped_storage())
    return output


def _has_mask(indices):
    return any(each.dtype == torch.bool for each in indices)


def _is_eager_forward(inputs):
    in_backward = torch._C._current_graph_task_id() != -1
    return not (in_backward or getattr(state, "in_graph", False)) and all(map(has_storage, inputs))


def _copy(host, non_blocking):
    """Only a copy to or from pinned memory can leave the host free."""
    (stream := streams.current()).launch(host.nbytes / COPY_BYTES_PER_S)
    if not (non_blocking and _is_pinned(host)):
        stream.synchronize()


def _pinned(tensor):
    tensor.untyped_storage().is_page_locked = True
    return tensor


def _is_pinned(tensor):
    return has_storage(tensor) and hasattr(tensor.untyped_storage(), "is_page_locked")


class _ToHost(torch.autograd.Function):
    @staticmethod
    def forward(context, tensor, non_blocking):
        copy = torch.empty_like(tensor, device=CPU, pin_memory=non_blocking)
        return copy.copy_(tensor, non_blocking)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(DEVICE), None


def _shown_on_card(tensor):
    return not getattr(state, "compiling", False) and on_card(tensor)


@not_compiled
def to(self, *args, **kwargs):
    """torch's own would see that nothing has to move between two devices that are both the CPU."""
    given = dict(kwargs)
    copy = given.pop("copy", False)
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **given)
    stays = device is not None and device.type == "cuda" and getattr(state, "compiling", False)
    if not (stays or _shown_on_card(self)) or device is None or device.type not in ("cpu", "cuda"):
        return Base.to(self, *args, **kwargs)
    leaves = device.type == "cpu"
    converted = Base.to(self, dtype=dtype, copy=copy and not leaves, memory_format=layout or torch.preserve_format)
    return _ToHost.apply(converted, non_blocking) if leaves else converted


def _read_on_host(name, refusal=None):
    @not_compiled
    def read(self, *args, **kwargs):
        if _shown_on_card(self):
            if refusal and not kwargs.get("force"):
                raise TypeError(refusal)
            self = self.cpu()
        return getattr(Base, name)(self, *args, **kwargs)

    return read


def _attribute(name, value):
    own = getattr(Base, name)
    return property(not_compiled(lambda self: value if _shown_on_card(self) else own.__get__(self)))


def _restore(storage, location):
    if location.startswith("cuda"):
        torch.cuda._lazy_init()
        allocator.add(storage)
        return storage
    return None


def _group_by_device(original):
    def group(lists, with_indices=False):
        groups = original(lists, with_indices)
        return {(found[0][0][0].device, dtype): found for (_, dtype), found in groups.items()}

    return group


def seeing_the_cpu(function):
    """Fake CUDA tensors would need a driver, so whatever makes fake tensors is shown those of the CPU."""

    def call(*args, **kwargs):
        before, state.compiling = getattr(state, "compiling", False), True
        try:
            return function(*args, **kwargs)
        finally:
            state.compiling = before

    return call


def _on_this_thread():
    torch._C._push_on_torch_dispatch_stack(Operators())
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor() then moves its result in sight of the mode.


def _on_every_thread(original):
    def run(thread):
        _on_this_thread()
        try:
            original(thread)
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    return run


def install():
    torch._C._ensureCUDADeviceGuardSet()
    Tensor.device, Tensor.is_cuda, Tensor.is_cpu = map(
        _attribute, ("device", "is_cuda", "is_cpu"), (DEVICE, True, False)
    )
    FakeTensorConverter.from_real_tensor = seeing_the_cpu(FakeTensorConverter.from_real_tensor)
    Tensor.to = to
    Tensor.cpu = not_compiled(lambda self, **kwargs: to(self, CPU, **kwargs))
    Tensor.cuda = not_compiled(
        lambda self, device=None, non_blocking=False, **kwargs: to(
            self, DEVICE if device is None else device, non_blocking=non_blocking, **kwargs
        )
    )
    Tensor.type_as = not_compiled(lambda self, other: to(self, other))
    Tensor.get_device = not_compiled(lambda self: 0 if _shown_on_card(self) else Base.get_device(self))
    Tensor.tolist = _read_on_host("tolist")
    Tensor.numpy = _read_on_host("numpy", "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    torch._C._group_tensors_by_device_and_dtype = _group_by_device(torch._C._group_tensors_by_device_and_dtype)
    torch.serialization.register_package(1, lambda storage: "cuda:0" if allocator.holds(storage) else None, _restore)

    _on_this_thread()
    # Code that asks whether any mode is on must not find the card's.
    count = torch._C._len_torch_dispatch_stack
    torch._C._len_torch_dispatch_stack = lambda: sum(
        not isinstance(torch._C._get_dispatch_stack_at(index), Operators) for index in range(count())
    )
    threading.Thread._bootstrap_inner = _on_every_thread(threading.Thread._bootstrap_inner)
