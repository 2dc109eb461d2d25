"""Find the passes of an unchanged torch loop. `batches.py` finds its batches, and `updates.py` its updates.

These hooks run in every step, with cold caches, where each Python call costs about a microsecond.
"""

import functools
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_pre_hooks as module_hooks

from profiler_kit.core.measurement import COMMUNICATION, OTHER
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.hooks.batches import BatchHooks
from profiler_kit.runtime.backends.pytorch.hooks.compiled_calls import follow_compiled
from profiler_kit.runtime.backends.pytorch.hooks.inputs import InputHooks
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models, first_input
from profiler_kit.runtime.backends.pytorch.hooks.trained import TrainedModels
from profiler_kit.runtime.backends.pytorch.hooks.updates import UpdateHooks
from profiler_kit.runtime.backends.pytorch.parallel import when_computed
from profiler_kit.runtime.backends.pytorch.tracing import TorchTracer
from profiler_kit.runtime.drivers.steps import EVALUATED, StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.faults import Function, followed_by, guarded, observed, observing
from profiler_kit.runtime.patching import undo_on_failure

CALLS_TO_INFER = 3
"""How often a model must run with nothing to train it before the loop counts as inference."""

MAX_MODELS_NAMED = 8
_KEY: Any = "profkit"


class TorchHooks:
    def __init__(self, loop: UserLoop, steps: StepFinder) -> None:
        self.steps, self._loop, self._clock = steps, loop, loop.clock
        self.models = Models(steps, self._before_model, self._after_model)
        self.batches = BatchHooks(loop, steps, self.await_forward)
        self.inputs = InputHooks(steps)
        self.updates = UpdateHooks(loop, steps, self.models, self.inputs, self.await_forward)
        self._trained = TrainedModels(self.models, self.updates.trained)
        self.forward_ends_early = False
        """Whether the lines between a model's call and backward are mostly something else than the loss."""

        self.loss: Any = None
        self._awaiting_forward = self._has_compiled = False
        self._compiled_depth = self._model_id = self._untrained_calls = 0
        self._leading: Model | None = None

        hooks = self.batches.hooks | self.updates.hooks | {"torch.autograd._engine_run_backward": self._backward}
        wrappers = {path: observed(patches.get(path), hook) for path, hook in hooks.items()}
        wrappers |= {path: followed_by(patches.get(path), note) for path, note in self.batches.afterwards.items()}
        self._replaced: dict[str, Function] = {
            path: functools.wraps(patches.get(path))(each) for path, each in wrappers.items()
        }
        undo_on_failure(self.switch_off)
        self._install(lambda hook: hook)
        follow_compiled(guarded(self._keep_compiler_out), guarded(self._enter_compiled), guarded(self._leave_compiled))
        for profiler in ("torch.profiler.profiler._KinetoProfile", "torch.autograd.profiler.profile"):
            patches.patch(f"{profiler}.__init__", observing(self._new_profiler))
        for path in patches.PATHS[patches.EXPORTS]:
            patches.on_import(path.rpartition(".")[0], functools.partial(self._patch_exporter, path))

    def _patch_exporter(self, path: str, module: Any) -> None:
        patches.patch(path, observing(self._exporting))

    def _exporting(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Pause the hooks during an export, since what they did would end up in its graph."""
        steps, awaiting = self.steps, self._awaiting_forward
        if get_ident() != steps.thread:
            return original(*args, **kwargs)
        self._loop.observer.discard_flop_count()
        self._loop.recorder.stop_tracing()
        self.await_forward(False)
        self.models.pause()
        steps.thread = None
        try:
            return original(*args, **kwargs)
        finally:
            steps.thread = steps.main
            self.models.resume()
            self.await_forward(awaiting)

    def _install(self, guard: Callable[[Function], Function]) -> None:
        for path, hook in self._replaced.items():
            if not self._has_compiled or patches.get(path) is hook:  # Else the script has its own around ours.
                patches.replace(path, guard(hook))
        for when, hook in (("pre", self.updates.before), ("post", self.updates.after)):
            patches.add_hook(f"torch.optim.optimizer._global_optimizer_{when}_hooks", _KEY, guard(guarded(hook)))
        self._module_hook = guard(guarded(self._on_module))
        self.await_forward()

    def _keep_compiler_out(self) -> None:
        """Hide the hooks from the compiler. That costs time in each, so it waits for the first torch.compile."""
        self._has_compiled = True
        self._install(torch.compiler.disable)

    def switch_off(self) -> None:
        self.steps.main = self.steps.thread = None
        self.models.look_for_more(False)
        for listener in self.models.listeners:
            listener.pause()
        self.await_forward(False)

    def await_forward(self, awaiting: bool = True) -> None:
        """Add or remove the hook on all modules. It stays only until forward begins, so a deep model pays once."""
        self._awaiting_forward = awaiting
        if awaiting and self.steps.main and not (self._compiled_depth or self.models.running):
            module_hooks[_KEY] = self._module_hook
            if len(module_hooks) > 1:
                module_hooks.move_to_end(_KEY, last=False)  # type: ignore[attr-defined]
        elif _KEY in module_hooks:
            del module_hooks[_KEY]

    def _on_module(self, module: torch.nn.Module, inputs: Any) -> None:
        """The hook on all modules, which finds one that has no `Model` yet."""
        if get_ident() != self.steps.thread:
            return
        if id(module) != self._model_id and (torch.is_grad_enabled() or self._clock.phase != "forward"):
            if next(module.parameters(), None) is None:
                return  # A transform or a metric.
            self._model_id = id(module)
            self.models.meet_late(module)
        if torch.is_grad_enabled() or self.steps.inference or self._clock.phase != "forward":  # Else it is a layer.
            self.begin_forward(module, True, inputs)

    def begin_forward(
        self, module: torch.nn.Module | None, leads: bool = True, args: Any = (), kwargs: Any = None
    ) -> None:
        """Mark the start of a forward pass. `module` is None for a function."""
        if not self._awaiting_forward:
            return
        steps, training = self.steps, module is None or module.training
        if steps.inference:
            steps.forward(False, leads=leads)
        elif torch.is_grad_enabled():
            if steps.furthest != "backward" and module is not None:
                self._trained.with_gradients.add(module)
                steps.training_rows = _rows(args, kwargs) or steps.training_rows
            steps.forward(training)
            self.await_forward(False)
        elif module is None:
            steps.forward_without_gradients(False, True)
        else:
            rows = None if training else _rows(args, kwargs)
            steps.forward_without_gradients(training, self._trained.includes(module), rows)

    def end_forward(self) -> None:
        if (self.forward_ends_early or self.steps.inference) and self._clock.phase == "forward":
            self._clock.mark(OTHER)
            self._awaiting_forward = True
        if self._awaiting_forward:
            if self.steps.state is EVALUATED:
                self.steps.after_evaluation()
            self.await_forward()

    def _before_model(self, model: Model, module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        steps, with_gradients = self.steps, torch.is_grad_enabled()
        if _KEY in module_hooks:
            del module_hooks[_KEY]
        if steps.furthest != "backward":
            self._look_for_inference(model, with_gradients and module.training)
        self.begin_forward(module, model is self._leading, args, kwargs)
        self.inputs.before_model(model, args, kwargs, with_gradients)
        if (
            self.models.has_had_several
            and 1 < len(self.models.known) <= MAX_MODELS_NAMED
            and self._clock.phase == "forward"
        ):
            self._clock.mark(model.forward)

    def _after_model(self, model: Model) -> None:
        if self._clock.phase is model.forward:
            self._clock.mark("forward")
            self._clock.limit()
        self.end_forward()

    def _look_for_inference(self, model: Model, in_training: bool) -> None:
        if self.steps.inference:
            self._leading = self._leading or model
            self._awaiting_forward = True
        elif not (self.steps.marked or in_training or self.updates.optimizers_made):
            self._leading = self._leading or model
            self._untrained_calls += model is self._leading
            if self._untrained_calls >= CALLS_TO_INFER and self._loop.only_ran_models():
                self.steps.inference = self._awaiting_forward = True

    def _backward(self, original: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        steps = self.steps
        if get_ident() != steps.thread or (self._has_compiled and torch._guards.CompileContext.try_get()):
            return original(outputs, *args, **kwargs)
        try:
            if self._loop.has_stopped:  # The fault may come before every other call of it.
                self._loop.between_steps()
            if self._awaiting_forward:
                self.await_forward(False)
            steps.before_backward(kwargs.get("accumulate_grad", True))
            self.inputs.before_backward(args[3] if len(args) > 3 else ())
            self.updates.before_backward(outputs)
            wants_loss = self.updates.has_ranks or not self._loop.watched  # Reading `grad_fn` takes microseconds.
            if wants_loss and getattr(loss := next(iter(outputs), None), "grad_fn", None):
                self.loss = None if self._loop.watched else loss.detach()  # type: ignore[union-attr]
                # Not while tracing: on a GPU the call comes on another thread, which cannot close this one's range.
                if self.updates.has_ranks and not self._clock.on_phase:
                    when_computed(outputs[0], guarded(lambda: self._clock.mark(COMMUNICATION)))
            steps.thread = None
            try:
                return original(outputs, *args, **kwargs)
            finally:
                steps.thread = steps.main
                steps.after_backward()
                self.updates.after_backward()
        finally:  # Whatever failed, a model that is made later must be found, to get the settings.
            if self.models.looking_late:
                self.models.look_for_more(False)
            self.await_forward()

    def _new_profiler(self, original: Function, *args: Any, **kwargs: Any) -> None:
        if not TorchTracer.starting:
            self._loop.trace.give_up("the script has a profiler of its own, and torch allows one at a time")
        original(*args, **kwargs)

    def _enter_compiled(self, first: Any) -> bool:
        if get_ident() != self.steps.main:
            return False
        if not (self._compiled_depth or self.models.running) and self.steps.thread:
            module = first if isinstance(first, torch.nn.Module) else None
            if not (module is not None and self.models.meet_compiled(module)):
                self.begin_forward(module)
                self.inputs.before_compiled(first)
        self._compiled_depth += 1
        self.models.pause()
        self.await_forward(self._awaiting_forward)
        return True

    def _leave_compiled(self) -> None:
        self._compiled_depth -= 1
        self.models.resume()
        self.await_forward(self._awaiting_forward)


def _rows(args: Any, kwargs: dict[str, Any] | None) -> int | None:
    first = first_input(args, kwargs or {})
    if isinstance(first, torch.Tensor):
        return first.shape[0] if first.dim() and not first.is_nested else None
    return len(first) if isinstance(first, list) else None
