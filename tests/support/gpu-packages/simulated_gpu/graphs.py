"""CUDA graphs, captured by hand or by torch.compile. A replay takes the card's time and allocates nothing."""

import weakref
from contextlib import contextmanager
from itertools import count

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu import streams
from simulated_gpu.allocator import REPLAYING, allocator
from simulated_gpu.tensors import seeing_the_cpu, state, tensors_in


class _Address:
    """Where a tensor lay during the capture. It does not keep the tensor alive."""

    def __init__(self, tensor):
        storage = tensor.untyped_storage()
        self._storage, self._bytes = weakref.ref(storage), storage.nbytes()
        self._key = vars(storage).setdefault("address", object())
        self._dtype, self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def tensor(self, freed):
        if (storage := self._storage()) is None:
            storage = freed.setdefault(self._key, torch.UntypedStorage(self._bytes))
        return torch.empty(0, dtype=self._dtype).set_(storage, *self._view)


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.seconds, self._operators, self._overwritten, self._pool = 0.0, [], [], None

    def capture_begin(self, pool=None, **options):
        if streams.current() is streams.DEFAULT:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        self._outer, self._pool = allocator.pool, allocator.new_pool()
        allocator.pool, streams.current().capture = self._pool, self

    def record(self, func, args, kwargs):
        given = dict(zip((each.name for each in func._schema.arguments), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in func._schema.arguments if x.alias_info and x.alias_info.is_write]
        self._overwritten += [(_Address(each), each.clone()) for each in tensors_in(written)]
        output = func(*args, **kwargs)
        if not (func.is_view or func.overloadpacket.__name__.startswith("empty")):
            self._operators.append((func, pytree.tree_map_only(torch.Tensor, _Address, (args, kwargs, output))))
        return output

    def capture_end(self):
        allocator.pool, streams.current().capture = self._outer, None
        with _unseen():  # A capture runs nothing.
            while self._overwritten:
                address, before = self._overwritten.pop()
                address.tensor({}).copy_(before)

    def replay(self):
        streams.current().launch(self.seconds)
        freed = {}
        with _unseen():
            for func, addresses in self._operators:
                args, kwargs, outputs = pytree.tree_map_only(_Address, lambda each: each.tensor(freed), addresses)
                for output, value in zip(tensors_in([outputs]), tensors_in([func(*args, **kwargs)]), strict=False):
                    output.copy_(value)

    def pool(self):
        return None


@contextmanager
def _unseen():
    with _disable_current_modes(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


def compile_graph(inductor, graph, inputs, **options):
    """Stands in for Inductor, and runs each operator as it is. With CUDA graphs, the third call is the first replay."""
    from torch._dynamo.backends.common import aot_autograd

    graphed, pool = inductor.config.get("triton.cudagraphs"), allocator.new_pool()

    def prepare(module, _):
        calls = count()

        def run(arguments):
            outer, state.in_graph = allocator.pool, torch.cuda.is_initialized()
            if graphed:
                allocator.pool = pool if next(calls) < 2 else REPLAYING
            try:
                return torch.fx.Interpreter(module).boxed_run(arguments)
            finally:
                allocator.pool, state.in_graph = outer, False

        run._boxed_call = True
        return run

    return aot_autograd(fw_compiler=prepare)(graph, inputs)


def hide_from_dynamo(convert_frame):
    convert_frame._compile = seeing_the_cpu(convert_frame._compile)
