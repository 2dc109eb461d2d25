"""Find the batches, passes and updates of an unchanged torch loop.

These hooks run in every step, with cold caches, where each Python call costs about a microsecond. So each is one
function, with no layer of wrapping.
"""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import _global_forward_pre_hooks as module_hooks
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from profiler_kit.core.measurement import COMMUNICATION, OTHER
from profiler_kit.runtime import loaders
from profiler_kit.runtime.backends.pytorch.compiled_calls import follow_compiled
from profiler_kit.runtime.backends.pytorch.observer import TorchObserver
from profiler_kit.runtime.backends.pytorch.parallel import when_computed
from profiler_kit.runtime.backends.pytorch.tracing import TorchTracer
from profiler_kit.runtime.drivers.steps import Epoch, StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.patching import hide_our_frames, patch, wrapped

Function = Callable[..., Any]

_KEY: Any = "profkit"


class _OnFirstUse:
    def __get__(self, iterator: Any, kind: type) -> Any:
        return self if iterator is None else vars(iterator).setdefault("_profkit", Epoch())


class TorchHooks:
    def __init__(self, loop: UserLoop) -> None:
        self.steps = StepFinder(loop)
        self._loop, self._clock, self._observer = loop, loop.clock, TorchObserver()
        self._main: int | None = get_ident()
        self._thread: int | None = self._main
        """The one that is watched. None inside a loader or backward, whose own doings are no phases."""

        self._awaiting_forward = self._has_compiled = self._has_ranks = False
        self._compiled_depth = self._update_depth = self._model_id = 0
        self._skipped: Any = False
        self._trained: set[int] = set()
        self._optimizers: set[int] = set()
        loop.observe(self._observer)

        _BaseDataLoaderIter._profkit = _OnFirstUse()  # type: ignore[attr-defined]
        self._replaced = [
            (owner, name, functools.wraps(getattr(owner, name))(hook(getattr(owner, name))))
            for owner, name, hook in (
                (DataLoader, "__iter__", self._beginning_epoch),
                (_BaseDataLoaderIter, "__next__", self._fetching),
                (_BaseDataLoaderIter, "_next_index", _noting_size),
                (torch.autograd, "_engine_run_backward", self._running_backward),
                (torch.optim.Optimizer, "zero_grad", self._clearing),
                (torch.amp.GradScaler, "step", self._scaling),
            )
        ]
        self._install(lambda hook: hook)
        follow_compiled(self._keep_compiler_out, self._enter_compiled, self._leave_compiled)
        for profiler in (torch.profiler.profiler._KinetoProfile, torch.autograd.profiler.profile):
            patch(profiler, "__init__", self._new_profiler)

    def _install(self, guard: Callable[[Function], Function]) -> None:
        for owner, name, hook in self._replaced:
            if not self._has_compiled or getattr(owner, name) is hook:  # Else the script has its own around ours.
                setattr(owner, name, guard(hook))
        _global_optimizer_pre_hooks[_KEY] = guard(self._before_update)
        _global_optimizer_post_hooks[_KEY] = guard(self._after_update)
        self._module_hook = guard(self._on_module)
        self._await_forward(True)

    def _keep_compiler_out(self) -> None:
        """That costs time in each hook, so it waits for the first torch.compile."""
        self._has_compiled = True
        self._install(torch.compiler.disable)

    def switch_off(self) -> None:
        self._main = self._thread = None
        self._await_forward(False)

    def _await_forward(self, awaiting: bool) -> None:
        """The hook on modules is there only until a forward pass begins, so a deep model pays for it once."""
        self._awaiting_forward = awaiting
        if awaiting and self._main and not self._compiled_depth:
            module_hooks[_KEY] = self._module_hook
            if len(module_hooks) > 1:
                module_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]
        elif _KEY in module_hooks:
            del module_hooks[_KEY]

    def _beginning_epoch(self, original: Function) -> Function:
        def begin(_: Function, loader: Any) -> Any:
            if (persistent := getattr(loader, "_iterator", None)) is not None:
                persistent._profkit.sizes.clear()
            if get_ident() != self._thread:
                return original(loader)
            self.steps.before_epoch()
            if loader.num_workers and persistent is None:
                self._loop.recorder.stop_tracing()  # A forked worker would go on profiling.
            self._thread = None
            try:
                iterator = original(loader)
            finally:
                self._thread = self._main
                self._clock.mark(OTHER)
            if epoch := getattr(iterator, "_profkit", None):
                epoch.loader_id, epoch.settings = id(loader), loaders.settings_of(loader)
                if isinstance(loader.dataset, IterableDataset) and loader.batch_size:  # It asks for full batches.
                    epoch.counter = loaders.SampleCounter(loader.batch_size)
            return iterator

        return wrapped(original, begin)

    def _fetching(self, original: Function) -> Function:
        def fetch(iterator: Any) -> Any:
            epoch = iterator._profkit
            if get_ident() != self._thread:
                epoch.sizes.clear()
                return original(iterator)
            self.steps.before_batch(epoch)
            self._thread = None
            try:
                batch = original(iterator)
            except BaseException as error:
                self.steps.after_epoch()
                hide_our_frames(error)
                raise
            finally:
                self._thread = self._main
                if not self._awaiting_forward:
                    self._await_forward(True)
            size = epoch.sizes.popleft() if epoch.sizes else None
            self.steps.after_batch((epoch.counter and epoch.counter.count(batch)) or size, epoch)
            return batch

        return fetch

    def _on_module(self, module: torch.nn.Module | None, inputs: Any = None) -> None:
        """`module` is None for a compiled function."""
        with_gradients = torch.is_grad_enabled()
        if get_ident() != self._thread:
            return
        if not with_gradients and self._clock.phase == "forward":
            self._loop.alive()
            return
        if module is not None and id(module) != self._model_id:
            if next(module.parameters(), None) is None:
                return  # A transform or a metric.
            self._model_id = id(module)
        training = module is None or module.training
        if with_gradients:
            self.steps.forward(training)
            self._await_forward(False)
        else:
            is_trained = module is None or not self._trained.isdisjoint(map(id, module.parameters()))
            self.steps.forward(module is not None and training, evaluating=is_trained)

    def _running_backward(self, original: Function) -> Function:
        def backward(outputs: Any, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or (self._has_compiled and torch._guards.CompileContext.try_get()):
                return original(outputs, *args, **kwargs)
            if self._awaiting_forward:
                self._await_forward(False)
            self._update_depth = 0  # No hook says that an update has raised.
            self.steps.before_backward(kwargs.get("accumulate_grad", True))
            # Not while tracing: on a GPU the call comes on another thread, which cannot close this one's range.
            if self._has_ranks and not self._clock.on_phase and getattr(next(iter(outputs), None), "grad_fn", None):
                when_computed(outputs[0], lambda: self._clock.mark(COMMUNICATION))
            self._thread = None
            try:
                return original(outputs, *args, **kwargs)
            except BaseException as error:
                hide_our_frames(error)
                raise
            finally:
                self._thread = self._main
                self.steps.after_backward()
                self._await_forward(True)

        return backward

    def _clearing(self, original: Function) -> Function:
        def zero_grad(*args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or self.steps.furthest != "backward":
                return original(*args, **kwargs)
            previous = self._clock.phase
            self._clock.mark("update")
            try:
                return original(*args, **kwargs)
            finally:
                self._clock.mark(previous)

        return zero_grad

    def _before_update(self, optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if get_ident() != self._thread:
            return None
        self._update_depth += 1
        if self._update_depth > 1:
            return None
        if id(optimizer) not in self._optimizers:
            self._meet(optimizer)
        self._skipped = False
        self.steps.before_update(optimizer)
        # Lightning and L-BFGS run forward and backward inside the update.
        if len(args) > 1 and callable(args[1]):
            return (args[0], wrapped(args[1], self._closure), *args[2:]), kwargs
        if kwargs and callable(kwargs.get("closure")):
            return args, kwargs | {"closure": wrapped(kwargs["closure"], self._closure)}
        return None

    def _meet(self, optimizer: Any) -> None:
        if len(self._optimizers) < 100:  # Some loops make one for each step.
            self._optimizers.add(id(optimizer))
            self._trained.update(id(each) for group in optimizer.param_groups for each in group["params"])
            self._observer.note_optimizer(optimizer)
            self._has_ranks = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1

    def _closure(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        self._clock.mark(OTHER)
        depth, self._update_depth = self._update_depth, 0
        loss = original(*args, **kwargs)
        self._update_depth = depth
        self.steps.before_update(None)
        return loss

    def _after_update(self, optimizer: Any, args: Any = None, kwargs: Any = None) -> None:
        if get_ident() != self._thread or not self._update_depth:
            return
        self._update_depth -= 1
        if self._update_depth:
            # A fused optimizer is always called, and skips on the device.
            found_inf = getattr(optimizer, "found_inf", None)
            self._skipped = found_inf is not None and found_inf.to("cpu", non_blocking=found_inf.is_cuda)
            return
        self.steps.after_update(optimizer, self._skipped)
        if not self._awaiting_forward:
            self._await_forward(True)

    def _scaling(self, original: Function) -> Function:
        def step(_: Function, scaler: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
            if get_ident() != self._thread or self._update_depth or not scaler.is_enabled():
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

        return wrapped(original, step)

    def _new_profiler(self, original: Function, *args: Any, **kwargs: Any) -> None:
        if not TorchTracer.starting:
            self._loop.give_up_tracing("the script has a profiler of its own, and torch allows one at a time")
        original(*args, **kwargs)

    def _enter_compiled(self, first: Any) -> bool:
        if get_ident() != self._main:
            return False
        if self._awaiting_forward and not self._compiled_depth:
            self._on_module(first if isinstance(first, torch.nn.Module) else None)
        self._compiled_depth += 1
        self._await_forward(self._awaiting_forward)
        return True

    def _leave_compiled(self) -> None:
        self._compiled_depth -= 1
        self._await_forward(self._awaiting_forward)


def _noting_size(original: Function) -> Function:
    def next_index(iterator: Any) -> Any:
        index = original(iterator)
        iterator._profkit.sizes.append(len(index) if iterator._auto_collation and hasattr(index, "__len__") else None)
        return index

    return next_index
