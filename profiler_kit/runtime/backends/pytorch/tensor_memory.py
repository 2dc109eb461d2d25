"""Follow every tensor's storage through one eager step, whether the tensors are real or fake."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from profiler_kit.core.measurement import DATA
from profiler_kit.core.memory import GRADIENTS, OPTIMIZER, PARAMETERS, TensorMemory
from profiler_kit.runtime.allocations import Allocations, Storage
from profiler_kit.runtime.backends.pytorch import nest, patches, tracing
from profiler_kit.runtime.backends.pytorch.dispatch import OperatorMode, in_backward, name_of

COMPILED = "Compiled code allocates out of sight, so its peak and its activations are not known."
OPAQUE = "Tensors in the mkldnn layout do not show their size, so the peak and the activations are not known."

Tensors = Callable[[], Iterable[Tensor]]


class _Marker:
    """Shows that the step's autograd graph is alive: it lives for as long as any of its nodes does."""


class TensorTracker(OperatorMode):
    def __init__(self, device: torch.device, weights: Tensors, state: Tensors, phase: Callable[[], str]) -> None:
        """`weights` are those that get gradients, and `state` is the optimizers'."""
        super().__init__()
        self._device, self._weights, self._state, self._phase = device.type, weights, state, phase
        self.allocations = Allocations()
        self._alive: dict[int, tuple[Storage, weakref.ref[Any]]] = {}
        self._modules: list[str] = []
        self._models: set[int] = set()
        self._batch_at = 0
        self._marker: _Marker | None = _Marker()
        self._graph = weakref.ref(self._marker)
        self._was_in_backward = self._saw_opaque = False

    @contextmanager
    def following(self, model: nn.Module | None, batch: Any = None) -> Iterator["TensorTracker"]:
        """Enter the mode itself within this. Without a model, each outermost module that runs is taken for one."""
        if model is not None:
            self.add_model(model, "")
        self.note_roles()
        self.hold(nest.tensors(batch))
        with ExitStack() as stack:
            stack.enter_context(tracing.module_ranges(model, self._within_module))
            stack.callback(patches.patch("torch.UntypedStorage.resize_", self._resize))  # FSDP frees weights so.
            yield self
        self.note_roles()
        self.active, self._marker = False, None
        self.allocations.close()

    def add_model(self, model: nn.Module, prefix: str) -> None:
        self._models.add(id(model))
        for name, weight in model.named_parameters(prefix):
            for storage in self.hold([weight], PARAMETERS):
                storage.name = name
        for module in model.modules():
            self.hold([*module.buffers(recurse=False), *(x for x in vars(module).values() if isinstance(x, Tensor))])

    def hold(self, tensors: Iterable[Tensor], kind: str | None = None) -> list[Storage]:
        """Track tensors that were there before the step, unless the step was seen to make them."""
        found = [self._note(part, None) for tensor in tensors for part in self._parts(tensor)]
        for storage in found:
            storage.kind = storage.kind or kind
        return found

    def note_roles(self) -> None:
        weights = list(self._weights())
        self.hold(weights, PARAMETERS)
        self.hold((each.grad for each in weights if each.is_leaf and each.grad is not None), GRADIENTS)
        self.hold(self._state(), OPTIMIZER)

    @contextmanager
    def within(self, path: str, layer: object) -> Iterator[None]:
        self._modules.append(path)
        try:
            yield
        finally:
            self._modules.pop()

    def _within_module(self, path: str, module: nn.Module) -> AbstractContextManager[None]:
        if not self._modules and id(module) not in self._models and not in_backward():
            self.add_model(module, path)
        return self.within(path, module)

    def _resize(self, original: Any, storage: Any, size: int) -> Any:
        result = original(storage, size)
        if known := self._alive.get(id(storage)):
            self.allocations.resize(known[0], size)
        return result

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        backward, phase, name = in_backward(), str(self._phase()), name_of(func)
        if self._was_in_backward and not backward:
            self.note_roles()
        self._was_in_backward = backward
        if backward and (node := torch._C._current_autograd_node()) and not hasattr(node, "variable"):
            node.metadata["profkit"] = self._marker  # type: ignore[index]
        if phase == DATA:  # What workers have loaded shows only once it is used.
            self._batch_at = self.allocations.count
        if name != "lift_fresh":
            for part in (part for each in nest.tensors((args, kwargs)) for part in self._parts(each)):
                # What shows first in backward was made there, out of sight, as a collective's buffer is.
                self._note(part, None, self.allocations.count if backward else self._batch_at)
        for part in (part for each in nest.tensors(output) for part in self._parts(each)):
            self._note(part, name)
        self.allocations.end_operator(phase, in_backward=backward)

    def _parts(self, tensor: Any) -> Iterator[Tensor]:
        if is_traceable_wrapper_subclass(tensor):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            yield from (part for each in inner if isinstance(each, Tensor) for part in self._parts(each))
        elif nn.parameter.is_lazy(tensor) or tensor.device.type != self._device:
            return
        elif tensor.is_sparse:
            yield from (tensor._indices(), tensor._values())
        elif tensor.layout == torch.strided:
            yield tensor
        else:
            self._saw_opaque |= tensor.is_mkldnn

    def _note(self, tensor: Tensor, operator: str | None, since: int = 0) -> Storage:
        own = tensor.untyped_storage()
        if known := self._alive.get(key := id(own)):
            self.allocations.resize(known[0], own.nbytes())
            return known[0]
        storage = Storage(
            name=operator or "made earlier",
            module=self._modules[-1] if operator and self._modules else "",
            shape=() if tensor.is_nested else tuple(tensor.shape),
            dtype=str(tensor.dtype).removeprefix("torch."),
            made_at=self.allocations.count if operator else None,
        )
        self._alive[key] = storage, weakref.ref(own, partial(self._free, key))
        self.allocations.resize(storage, own.nbytes(), None if operator else since)
        return storage

    def _free(self, key: int, _: object) -> None:
        self.allocations.resize(self._alive.pop(key)[0], 0)

    def memory(self) -> tuple[TensorMemory, str | None]:
        """The step's memory, and the reason if a part of it is missing."""
        why = OPAQUE if self._saw_opaque else self.error and f"Following the tensors failed: {self.error}"
        return self.allocations.summary(whole=not why), why

    def unfollowed(self, model: nn.Module | None = None) -> TensorMemory:
        """What is known without a step. A compiled one would run eagerly under a dispatch mode."""
        if model is not None:
            self.add_model(model, "")
        self.note_roles()
        memory = self.allocations.summary(whole=False)
        trained = self.hold(each for each in self._weights() if each.requires_grad)
        memory.gradients_bytes = sum(each.bytes for each in set(trained))
        return memory

    def kept(self) -> str | None:
        """What the step made that is alive even now, in words."""
        made = [each for each, _ in list(self._alive.values()) if each.made_at is not None and each.kind is None]
        found = ["its autograd graph"] if self._graph() else []
        if made:
            largest = max(made, key=lambda each: each.bytes)
            where = f" in {largest.module}" if largest.module else ""
            shape = "x".join(map(str, largest.shape)) or "scalar"
            more = f", and {len(made) - 1} smaller" if len(made) > 1 else ""
            found.insert(0, f"a {shape} tensor from {largest.name}{where}{more}")
        return ", and ".join(found) or None


def optimizer_state(optimizers: Iterable[Any]) -> list[Tensor]:
    return [tensor for each in optimizers for tensor in nest.tensors(list(getattr(each, "state", {}).values()))]
