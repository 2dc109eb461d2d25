"""Observe a torch script's first steps: its phases, its inputs, and whether the settings took effect."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import get_ident
from types import CodeType
from typing import TYPE_CHECKING, Any

import psutil
import torch

from profiler_kit.core.facts import Facts, Loader, Mistakes
from profiler_kit.core.measurement import OTHER
from profiler_kit.core.messages import Started, Watch
from profiler_kit.core.work import Padding
from profiler_kit.runtime import faults, functions, places
from profiler_kit.runtime.backends import nests
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, first_input
from profiler_kit.runtime.backends.pytorch.hooks.passes import TorchHooks
from profiler_kit.runtime.backends.pytorch.mistakes.search import MistakeSearch
from profiler_kit.runtime.backends.pytorch.mistakes.validation import ValidationProbe
from profiler_kit.runtime.backends.pytorch.observer import TorchObserver
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.survey import Survey
from profiler_kit.runtime.drivers.user_loop import UserLoop

if TYPE_CHECKING:
    from profiler_kit.runtime.backends.pytorch.sampling.script import ScriptSampler
    from profiler_kit.runtime.backends.pytorch.settings.for_scripts import Settings
from profiler_kit.runtime.faults import Function

_QUIET_THREADS = (
    "tqdm.", "rich.", "tensorboard.", "tensorboardX.", "mlflow.", "wandb.", "comet_ml.", "torch.",
    "lightning.", "pytorch_lightning.", "multiprocessing.queues",
)  # fmt: skip
_QUIET_PROCESSES = ("compile_worker", "resource_tracker", "torch_shm_manager", "multiprocessing.forkserver")


class ScriptObserver(TorchObserver):
    def __init__(self, loop: UserLoop, hooks: TorchHooks, settings: "Settings | None", request: Watch) -> None:
        super().__init__()
        self._loop, self._hooks, self._models, self._settings = loop, hooks, hooks.models, settings
        self.is_watched = loop.watched
        self._survey: Survey | None = None
        self._request = request
        self._input_shapes: list[list[int]] = []
        self._called: dict[Model, None] = {}
        self._mistakes, self._validation = MistakeSearch(hooks.steps), ValidationProbe(hooks.models)
        hooks.updates.on_new_optimizer, hooks.updates.on_weights = self.note_optimizer, self.note_weights

    def describe(self, started: Started) -> Device:
        in_models = self._models.weights()
        if not self._weights:
            self.note_weights(in_models)
        elif all(each.is_cpu for each in self._weights):  # An offloaded optimizer has copies of the models' weights.
            self._weights += [each for each in in_models if not each.is_cpu]
        device = super().describe(started)
        started.settings.inference = self._hooks.steps.inference
        return device

    def begin_survey(self) -> None:
        hooks, by_hand = self._hooks, self._hooks.updates.by_hand
        if by_hand:
            hooks.steps.after_backward_comes = "update"
        self._models.inspect = self._inspect
        self._mistakes.start()
        if sys.getprofile() is None:  # Else the script runs under a profiler of its own.
            nodes = torch._C._autograd._get_sequence_nr
            self._survey = Survey(self._loop.recorder, nodes, self._loop.code, by_hand.read if by_hand else None)
            self._models.listen(self._survey)

    def _inspect(self, model: Model, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (torch.is_grad_enabled() or self._hooks.steps.inference):
            return call(*args, **kwargs)
        self._called[model] = None
        if user := places.users_frame():
            frames = (x for x in functions.frames() if x.f_globals is not vars(torch.nn.modules.module))
            made = places.Call.of(user, next(x for x in frames if not functions.is_ours(x.f_code)))
            model.called_at[made.place] = made.is_direct
        self._input_shapes = self._input_shapes or nests.shapes((args, kwargs))
        with ExitStack() as stack:
            layer = model.sequence_layer() if model.sequence_layer else None
            # Only a hook shows where a time-major model has its samples, and compiled code may leave hooks out.
            needs_hook = model.batch_axis is None and not getattr(layer, "batch_first", True)
            if self._settings:
                stack.enter_context(self._settings.inspecting(eager=needs_hook))
            may_hook = not self.graphs() or (self._settings and needs_hook)
            if model.batch_axis is None and layer is not None and may_hook:
                hook = _batch_axis_finder(model, first_input(args, kwargs))
                stack.enter_context(layer.register_forward_pre_hook(faults.guarded(hook), with_kwargs=True))
            output = call(*args, **kwargs)
        if model.batch_axis is None and getattr(layer, "batch_first", True):
            model.batch_axis = 0
        return output

    def end_survey(self, started: Started) -> None:
        survey, self._survey, self._models.inspect = self._survey, None, None
        self._models.look_for_more(False)
        if self._settings:
            self._settings.end_survey()
        called = list(self._called or self._models.known.values())
        with suppress(ValueError):  # A lazy layer that never ran has no size.
            started.parameters = sum(each.numel() for each in self._models.weights(called)) or None
            started.weight_ranks = sorted({each.dim() for each in self._models.weights()})
        started.input_shapes = self._input_shapes
        started.facts.in_use = self._settings_in_use(started, called)
        if survey:
            self._models.listeners.remove(survey)
            survey.pause()
            self._hook_functions(survey, started)

    def _settings_in_use(self, started: Started, models: list[Model]) -> list[str]:
        # An autocast around a frozen teacher alone leaves the trained model's precision open.
        has_autocast = self._autocast and (self._trains_under_autocast or self._hooks.steps.inference)
        in_use = {
            "precision": has_autocast or started.settings.precision.endswith(("-true", "fp64")),
            "memory_format": started.settings.memory_format == "channels_last",
            "compile": all(model.is_compiled for model in models) if models else self.graphs(),
            "optimizer": self._stepped and all(getattr(x, "defaults", {}).get("fused") for x in self._stepped),
        }
        return [name for name, used in in_use.items() if used]

    def _hook_functions(self, survey: Survey, started: Started) -> None:
        hooks, steps = self._hooks, self._hooks.steps
        forward, update = survey.forward_functions, survey.update_functions
        # The lines after backward are the update only if it is written by hand, and in no function of its own.
        steps.after_backward_comes = "update" if hooks.updates.by_hand and not update else OTHER
        if hooks.updates.by_hand and not update:
            started.remarks.append(
                "The loop updates the weights by hand, so its time from backward to the next forward counts as "
                "the update."
                if forward or self._models.known or self._loop.loader != Loader()
                else "Forward and the update are lines of the loop itself, and both count as `forward`."
            )
        if steps.inference:
            return
        bounds = started.forward_bounds = self._request.forward_bounds or survey.forward_bounds()
        steps.forward_begins_early, hooks.forward_ends_early = bounds.begins_early, bounds.ends_early
        _intercept(forward, self._as_forward)
        _intercept(update, self._as_update)
        _intercept(survey.other_functions(bounds), self._as_other)
        if self._settings and forward:
            self._settings.outside_models = forward[0].co_qualname

    def _is_watched(self) -> bool:
        return (
            not torch.compiler.is_compiling() and get_ident() == self._hooks.steps.thread and not self._models.running
        )

    def _as_forward(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        if not self._is_watched():
            return original(*args, **kwargs)
        self._hooks.begin_forward(None)
        output = original(*args, **kwargs)
        self._hooks.end_forward()
        return output

    def _as_update(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        return self._within("update", original, args, kwargs)

    def _as_other(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        return self._within(OTHER, original, args, kwargs)

    def _within(self, phase: str, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._is_watched():
            return original(*args, **kwargs)
        clock, previous = self._loop.clock, self._loop.clock.phase
        clock.mark(phase)
        try:
            return original(*args, **kwargs)
        finally:
            if clock.phase == phase:
                clock.mark(previous)

    def start_counting(self, started: Started, phase: Callable[[], str]) -> bool:
        if (counts := super().start_counting(started, phase)) and self._counted:
            self._counted.counts.on_operator = self._mistakes.begin_count()
        return counts

    def validated(self) -> None:
        self._validation.validated()

    def later_facts(self) -> Facts | None:
        found, taken_out = self._validation.take(), self._settings.taken_out if self._settings else None
        return Facts(mistakes=Mistakes(validation_pass=found, taken_out=taken_out)) if found or taken_out else None

    def padding(self, tokens_so_far: int) -> Padding | None:
        inputs = self._hooks.inputs
        if not (shares := inputs.padding.shares(tokens_so_far)):
            return None
        return Padding(share=shares[0], beyond_longest=shares[1], skipped=self._packs, place=inputs.tokens_given_at)

    def verify(self, started: Started) -> None:
        started.facts.mistakes = self._mistakes.end(self._stepped, counted=bool(self._counted))
        if self._settings:
            self._settings.verify(started, list(self._called))

    def is_finite(self) -> bool:
        loss, self._hooks.loss = self._hooks.loss, None
        return loss is None or bool(loss.isfinite().all())

    def loads_unseen(self) -> str | None:
        compiling = getattr(sys.modules.get("torch._inductor.async_compile"), "AsyncCompile", None)
        pool = compiling.pool() if compiling and compiling.pool.cache_info().currsize else None
        for thread in set(threading.enumerate()) - {threading.main_thread(), *getattr(pool, "_threads", ())}:
            module = getattr(getattr(thread, "_target", None) or type(thread), "__module__", "")
            if not f"{module}.".startswith(_QUIET_THREADS):
                return f"the script's thread {thread.name}"
        for child in psutil.Process(os.getpid()).children():
            with suppress(psutil.Error):
                command = " ".join(child.cmdline())
                if child.pid not in self._hooks.batches.worker_pids and not any(x in command for x in _QUIET_PROCESSES):
                    return f"a process that the script started ({child.name()})"
        return "DALI" if "nvidia.dali" in sys.modules else None

    def empty_queue(self) -> None:
        self._hooks.batches.emptied = set()

    def switcher(self) -> Any:
        from profiler_kit.runtime.backends.pytorch.settings.switching import RunningScript, Switcher

        def optimizers() -> list[Any]:
            return [each for each in self._stepped if isinstance(each, torch.optim.Optimizer)]

        return Switcher(RunningScript(self._hooks, self._request.config, optimizers), str(self._device))

    def sampler(self) -> "ScriptSampler | None":
        return self._settings.sampler if self._settings else None


def _intercept(codes: list[CodeType], around: Function) -> None:
    for code in codes[:16]:
        for function in functions.functions_of(code):
            functions.intercept(function, around)


def _batch_axis_finder(model: Model, given: Any) -> Function:
    """A hook on a sequence layer that finds which of the first two axes of the model's input is the batch."""

    def find(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
        inner, shape = first_input(args, kwargs), tuple(getattr(given, "shape", ()))[:2]
        if isinstance(inner, torch.Tensor) and inner.dim() == (2 if isinstance(layer, torch.nn.RNNCellBase) else 3):
            size = inner.shape[0 if getattr(layer, "batch_first", True) else 1]
            model.batch_axis = shape.index(size) if size in shape else 0
        elif isinstance(inner, torch.nn.utils.rnn.PackedSequence) and (size := int(inner.batch_sizes[0])) in shape:
            model.batch_axis = shape.index(size)

    return find
