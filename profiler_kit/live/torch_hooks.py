"""Find the batches, passes and updates of an unchanged torch loop."""

import functools
from collections import deque
from collections.abc import Callable
from threading import get_ident
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import _global_forward_pre_hooks as module_hooks
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler_kit.backends import loaders
from profiler_kit.backends.autograd import when_computed
from profiler_kit.live.cycles import Cycles
from profiler_kit.live.patching import patch, wrapped
from profiler_kit.live.recorder import Recorder
from profiler_kit.live.torch_runtime import TorchRuntime
from profiler_kit.records import COMMUNICATION, OTHER

_KEY: Any = "profkit"


class _Epoch:
    """What a loader's iterator has been asked for and has not yet given."""

    def __init__(self) -> None:
        self.sizes: deque[int | None] = deque()
        self.settings: dict[str, Any] = {}
        self.counter: loaders.SampleCounter | None = None


def _epoch_of(iterator: Any) -> _Epoch:
    return vars(iterator).get("_profkit") or vars(iterator).setdefault("_profkit", _Epoch())


class TorchHooks:
    """The hook on modules is there only until a forward pass begins, so a deep model pays for it once."""

    def __init__(self, recorder: Recorder) -> None:
        self.cycles = Cycles(recorder)
        self.thread: int | None = get_ident()
        """The one that is watched. None once the hooks are switched off."""

        self._recorder, self._runtime = recorder, TorchRuntime()
        self._busy = self._shielded = False
        self._awaiting_forward = True
        self._compiled_depth = self._update_depth = self._model_id = 0
        self._skipped: Any = False
        self._trained: set[int] = set()
        self._optimizers: set[int] = set()
        recorder.use(self._runtime)

        # Looked up at each call, because `_shield` replaces these methods.
        def late(name: str) -> Callable[..., Any]:
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)

        self._module_hook = late("_on_module")
        register_optimizer_step_pre_hook(late("_before_update"))
        register_optimizer_step_post_hook(late("_after_update"))
        patch(DataLoader, "__iter__", late("_begin_epoch"))
        patch(_BaseDataLoaderIter, "__next__", late("_fetch"))
        patch(_BaseDataLoaderIter, "_next_index", late("_note_size"))
        patch(torch.autograd, "_engine_run_backward", late("_backward"))
        patch(torch.optim.Optimizer, "zero_grad", late("_zero_grad"))
        patch(torch.amp.GradScaler, "step", late("_scaled_update"))
        patch(torch, "compile", self._compile)
        for profiler in (torch.profiler.profiler._KinetoProfile, torch.autograd.profiler.profile):
            patch(profiler, "__init__", self._new_profiler)
        self._await_forward(True)

    def switch_off(self) -> None:
        self.thread = None
        self._await_forward(False)

    def _await_forward(self, awaiting: bool) -> None:
        self._awaiting_forward = awaiting
        if awaiting and self.thread and not self._compiled_depth:
            module_hooks[_KEY] = self._module_hook
            module_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]
        else:
            module_hooks.pop(_KEY, None)

    def _begin_epoch(self, original: Any, loader: Any) -> Any:
        if self._busy or get_ident() != self.thread:
            return original(loader)
        if (persistent := getattr(loader, "_iterator", None)) is not None:
            _epoch_of(persistent).sizes.clear()
        self.cycles.before_epoch()
        if loader.num_workers and persistent is None:
            self._recorder.spoil_trace()  # A forked worker would go on profiling.
        self._busy = True
        try:
            iterator = original(loader)
        finally:
            self._busy = False
            self._recorder.enter(OTHER)
        if isinstance(iterator, _BaseDataLoaderIter):
            epoch = _epoch_of(iterator)
            epoch.settings = loaders.settings_of(loader)
            if isinstance(loader.dataset, IterableDataset) and loader.batch_size:  # It asks for full batches only.
                epoch.counter = loaders.SampleCounter(loader.batch_size)
        return iterator

    def _note_size(self, original: Any, iterator: Any) -> Any:
        index = original(iterator)
        _epoch_of(iterator).sizes.append(len(index) if iterator._auto_collation and hasattr(index, "__len__") else None)
        return index

    def _fetch(self, original: Any, iterator: Any) -> Any:
        epoch = _epoch_of(iterator)
        if self._busy or get_ident() != self.thread:
            epoch.sizes.clear()
            return original(iterator)
        self.cycles.before_batch()
        self._busy = True
        try:
            batch = original(iterator)
        except BaseException:
            self.cycles.after_epoch()
            raise
        finally:
            self._busy = False
            self._await_forward(True)
        size = epoch.sizes.popleft() if epoch.sizes else None
        self.cycles.after_batch((epoch.counter and epoch.counter.count(batch)) or size, epoch.settings)
        return batch

    def _on_module(self, module: torch.nn.Module | None, inputs: Any = None) -> None:
        """`module` is None for a compiled function."""
        if self._busy or get_ident() != self.thread:
            return
        with_gradients = torch.is_grad_enabled()
        if not with_gradients and self._recorder.marks.phase == "forward":
            return
        judging = False
        if module is not None:
            if id(module) != self._model_id and next(module.parameters(), None) is None:
                return  # A transform or a metric.
            self._model_id = id(module)
            judging = not (with_gradients or module.training or self._trained.isdisjoint(map(id, module.parameters())))
        self.cycles.forward(training=with_gradients and (module is None or module.training), judging=judging)
        if with_gradients:
            self._await_forward(False)

    def _backward(self, original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._busy or get_ident() != self.thread or (self._shielded and torch._guards.CompileContext.try_get()):
            return original(outputs, *args, **kwargs)
        self._await_forward(False)
        self.cycles.before_backward()
        if dist.is_available() and dist.is_initialized() and getattr(next(iter(outputs), None), "grad_fn", None):
            self._mark_communication(outputs[0])
        self._busy = True
        try:
            return original(outputs, *args, **kwargs)
        finally:
            self._busy = False
            self.cycles.after_backward()
            self._await_forward(True)

    def _mark_communication(self, loss: torch.Tensor) -> None:
        # Not while tracing: on a GPU the call comes on another thread, which cannot close this one's range.
        if dist.get_world_size() > 1 and not self._recorder.marks.on_phase:
            when_computed(loss, lambda: self._recorder.enter(COMMUNICATION))

    def _zero_grad(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._busy or get_ident() != self.thread or not self._recorder.marks:
            return original(*args, **kwargs)
        previous = self._recorder.enter("update")
        try:
            return original(*args, **kwargs)
        finally:
            self._recorder.enter(previous)

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # While busy, it is one of the optimizers that a hook runs for each parameter during backward.
        if self._busy or get_ident() != self.thread:
            return None
        self._update_depth += 1
        if self._update_depth > 1:
            return None
        if id(optimizer) not in self._optimizers and len(self._optimizers) < 100:
            self._optimizers.add(id(optimizer))
            self._trained.update(id(each) for group in optimizer.param_groups for each in group["params"])
            self._runtime.note_optimizer(optimizer)
        self._skipped = False
        self.cycles.before_update(optimizer)
        # Lightning and L-BFGS run forward and backward inside the update.
        if len(args) > 1 and callable(args[1]):
            return (args[0], self._marked(args[1]), *args[2:]), kwargs
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": self._marked(kwargs["closure"])}
        return None

    def _marked(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        def run(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._recorder.enter(OTHER)
            depth, self._update_depth = self._update_depth, 0  # If it raises, no hook comes to end the update.
            loss = original(*args, **kwargs)
            self._update_depth = depth
            self.cycles.enter_update()
            return loss

        return wrapped(closure, run)

    def _after_update(self, optimizer: Any, *_: Any) -> None:
        if self._busy or get_ident() != self.thread or not self._update_depth:
            return
        self._update_depth -= 1
        if self._update_depth:
            # A fused optimizer is always called, and skips on the device.
            found_inf = getattr(optimizer, "found_inf", None)
            self._skipped = found_inf is not None and found_inf.to("cpu", non_blocking=found_inf.is_cuda)
            return
        self.cycles.after_update(optimizer, self._skipped)
        self._await_forward(True)

    def _scaled_update(self, original: Any, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._busy or get_ident() != self.thread or self._update_depth or not scaler.is_enabled():
            return original(scaler, optimizer, *args, **kwargs)
        self._before_update(optimizer, (), {})
        self._skipped = True  # Unless the optimizer's own hook says otherwise.
        try:
            result = original(scaler, optimizer, *args, **kwargs)
        except BaseException:
            self._update_depth = 0
            raise
        self._after_update(optimizer)
        return result

    def _new_profiler(self, original: Any, *args: Any, **kwargs: Any) -> None:
        if not getattr(self._recorder.runtime, "tracing_itself", False):
            self._recorder.spoil_trace("the script has a profiler of its own, and torch allows one at a time")
        original(*args, **kwargs)

    def _compile(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        self._shield()
        compiled = original(*args, **kwargs)
        is_decorator = (args[0] if args else kwargs.get("model")) is None
        return compiled if is_decorator or not isinstance(compiled, FunctionType) else self._around_compiled(compiled)

    def _shield(self) -> None:
        """Keep the compiler out of the hooks. That costs time in each, so it waits for the first torch.compile."""
        if self._shielded:
            return
        self._shielded = True
        from torch._dynamo.eval_frame import OptimizedModule, skip_code

        for name in (
            "_begin_epoch", "_fetch", "_on_module", "_backward", "_zero_grad", "_before_update", "_after_update",
            "_scaled_update", "_enter_compiled", "_leave_compiled",
        ):  # fmt: skip
            setattr(self, name, torch.compiler.disable(getattr(self, name)))
        OptimizedModule.__call__ = self._around_compiled(OptimizedModule.__call__)  # type: ignore[method-assign]
        for function in (self._module_hook, wrapped(print, print), OptimizedModule.__call__):
            skip_code(function.__code__)

    def _around_compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A hook on modules would be compiled into the graph, so this takes its place."""

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or not self._enter_compiled(args[0] if args else None):
                return function(*args, **kwargs)
            try:
                return function(*args, **kwargs)
            finally:
                self._leave_compiled()

        return call

    def _enter_compiled(self, first: Any) -> bool:
        if get_ident() != self.thread:
            return False
        if self._awaiting_forward and not self._compiled_depth:
            self._on_module(first if isinstance(first, torch.nn.Module) else None)
        self._compiled_depth += 1
        self._await_forward(self._awaiting_forward)
        return True

    def _leave_compiled(self) -> None:
        self._compiled_depth -= 1
        self._await_forward(self._awaiting_forward)
