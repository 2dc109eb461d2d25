"""One PyTorch step, with phase marks in it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, Unsupported
from profiler_kit.core.facts import Facts, WithoutGradient
from profiler_kit.core.measurement import COMMUNICATION
from profiler_kit.core.messages import Effects, MemoryRead
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import Mark, checks, take_step
from profiler_kit.runtime.backends.pytorch import nest, parallel, patches, tensor_memory, tracing
from profiler_kit.runtime.backends.pytorch.device import device_of
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.backends.pytorch.parallel import when_computed
from profiler_kit.runtime.backends.pytorch.settings import compile, for_workloads, layout, table
from profiler_kit.runtime.backends.pytorch.settings.optimizer import optimizer_of
from profiler_kit.runtime.backends.pytorch.settings.running import FIRST_SCALE
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import RunningLoaders
from profiler_kit.runtime.backends.pytorch.settings.switching import Switcher, Wrappers
from profiler_kit.runtime.backends.pytorch.workloads import forward_of
from profiler_kit.runtime.drivers.feeder import Feeder


class TorchStep:
    run: Callable[[Mark], Any]
    graphs = staticmethod(tracing.graphs)

    def __init__(self, workload: Workload, config: Config) -> None:
        for_workloads.check_supported(config)
        patches.require(patches.COUNTS, patches.COMPILER)
        table.apply_to_process(config)
        self.config, self._device = config, torch.device(config.device)
        self.device = device_of(self._device)
        self.cuda_graphs = compile.uses_cuda_graphs(config)
        self.min_warmup_steps = 3 if self.cuda_graphs else 0  # They warm up, record, then replay.

        model, batch = for_workloads.place(workload, config)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        self._parts = parts = for_workloads.convert(model, config)
        self.batch = for_workloads.convert_batch(batch, parts)
        self.eager, self.model, self.shared, self.autocast = parts.model, parts.wrapped, parts.shared, parts.autocast
        self.forward = forward_of(workload, inference=config.inference)

        self._last: Any = None
        self._skipped: Tensor | bool = False
        self.optimizer: Any = None
        self.scaler: Any = None
        self.trained: list[Tensor] = []
        self._seen = Facts()
        self._passes = 0
        self.run = self._infer if config.inference else self._train_first
        if config.inference:
            return
        self.optimizer = optimizer_of(workload, config, parts.model)
        self.trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.clip = workload.clip_grad_norm
        closure = inspect.signature(type(self.optimizer).step).parameters.get("closure")
        self._needs_closure = closure is not None and closure.default is closure.empty
        if self._needs_closure and (config.uses_scaler or config.accumulate > 1):
            raise Unsupported(
                f"{type(self.optimizer).__name__} runs its own passes: no scaler or --accumulate fits it."
            )
        if config.uses_scaler:
            self.scaler = torch.amp.GradScaler(self._device.type)
            self.optimizer.register_step_post_hook(self.note_update)

    def feed(self, batch: Any) -> None:
        self.batch = for_workloads.convert_batch(batch, self._parts, self._device)

    def accumulate(self, mark: Mark) -> None:
        with self.shared.no_sync() if self.shared is not None else nullcontext():  # type: ignore[operator]
            self._pass(mark, exchanges=False)

    def _pass(self, mark: Mark, *, exchanges: bool = True) -> Any:
        mark("forward")
        if self.cuda_graphs and not self._passes:
            torch.compiler.cudagraph_mark_step_begin()
        if self.autocast:
            with self.autocast:
                loss = self.forward(self.model, self.batch)
        else:  # An empty context would cost as much as the marks do.
            loss = self.forward(self.model, self.batch)
        mark("backward")
        scaled = loss if self.config.accumulate == 1 else loss / self.config.accumulate
        scaled = self.scaler.scale(scaled) if self.scaler else scaled
        if self.shared is not None and exchanges:
            when_computed(scaled, partial(mark, COMMUNICATION))
        scaled.backward()
        self._passes += 1
        return loss

    def _train_by_closure(self, mark: Mark) -> bool:
        def closure() -> Any:
            self.optimizer.zero_grad()
            self._last, self._passes = self._pass(mark), 0
            mark("update")
            return self._last

        mark("forward")
        self.optimizer.step(closure)
        self.optimizer.zero_grad()
        return False

    def _train(self, mark: Mark) -> Tensor | bool:
        optimizer, scaler, loss = self.optimizer, self.scaler, self._pass(mark)
        mark("update")
        if self.clip is not None:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.trained, self.clip)
        if scaler:
            self._skipped = True  # Unless the optimizer's hook says otherwise.
            scaler.step(optimizer)
            scaler.update()
        else:
            self._skipped = False
            optimizer.step()
        optimizer.zero_grad()
        self._last, self._passes = loss, 0
        return self._skipped

    def _infer(self, mark: Mark) -> None:
        mark("forward")
        self._last = None  # Holding the last outputs through this step would raise its peak memory.
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad(), self.autocast or nullcontext():
            self._last = self.forward(self.model, self.batch)

    def _train_first(self, mark: Mark) -> Tensor | bool:
        """An ordinary step that also makes sure that there is something to train."""
        forward = self.forward

        def checking_forward(model: Any, batch: Any) -> Any:
            loss = forward(model, batch)
            return checks.check_loss(
                loss, is_tensor=isinstance(loss, Tensor), has_gradient=getattr(loss, "requires_grad", False)
            )

        def checking_mark(phase: str) -> None:
            if phase == "update":
                self._note_gradients()
            mark(phase)

        self.forward, train = checking_forward, self._train_by_closure if self._needs_closure else self._train
        skipped = train(checking_mark)
        self.forward, self.run = forward, train
        return skipped

    def _note_gradients(self) -> None:
        idle = {id(each): each.numel() for each in self.trained if each.grad is None}
        if len(idle) == len(self.trained):
            raise NothingTrained("No parameter of the optimizer got a gradient. Look for a detach().")
        names = [name for name, each in self.eager.named_parameters() if id(each) in idle and each.requires_grad]
        if names:
            share = sum(idle.values()) / sum(each.numel() for each in self.trained)
            self._seen.without_gradient = WithoutGradient(share, names[:3], len(names))
        if self._passes > 1:
            self._seen.accumulation = self._passes
        if any(hasattr(each, "to_local") for each in self.trained):
            self._seen.sharded = True

    def note_update(self, optimizer: Any, *_: Any) -> None:
        # A fused optimizer is always called, and skips on the device. Its flag is read after the block.
        found_inf = getattr(optimizer, "found_inf", None)
        self._skipped = False if found_inf is None else found_inf

    def switcher(self, config: Config, feeder: Feeder | None) -> Switcher:
        return Switcher(RunningWorkload(self, config, feeder), self.config.device)

    def is_finite(self) -> bool:
        last, self._last = self._last, None
        # By the extremes, since a mask as large as the outputs would count in the peak memory.
        return all(x.amax().isfinite() and x.amin().isfinite() for x in nest.floating(last) if x.numel())

    def latest_loss(self) -> float:
        return float(self._last.detach())

    def parameters(self) -> int:
        return self._parameters

    def trained_parameters(self) -> int:
        return sum(each.numel() for each in self.trained if each.requires_grad)

    def recipe(self) -> list[str]:
        return for_workloads.lines(self.config, self.eager, self.optimizer)

    def read_back(self) -> Effects:
        # Taken first: counting runs the model again, which may move the compiler's counters.
        compiler = compile.compiler_state()
        counts = OperatorCounts()
        with counts:
            with torch.set_grad_enabled(not self.config.inference), self.autocast or nullcontext():
                output = self.forward(self.eager, self.batch)
            if not self.config.inference:
                output.backward()
        self.eager.zero_grad()
        found = for_workloads.verify(self.config, counts, compiler, self.optimizer, self._seen)
        if self.optimizer and self._needs_closure:
            found.flops_per_step = None
            found.why_no_flops = f"{type(self.optimizer).__name__} takes another number of passes in each step."
        if self.shared is not None and not parallel.has_synchronised(self.shared):
            apart = "The ranks exchanged no gradients. `loss` must call the model that it is given."
            found.observations.append(checks.no_effect("ranks", apart))
        return found

    def _tracker(self, phases: list[str]) -> tensor_memory.TensorTracker:
        state = partial(tensor_memory.optimizer_state, [self.optimizer])
        return tensor_memory.TensorTracker(self._device, lambda: self.trained, state, lambda: phases[-1])

    def following(self, phases: list[str]) -> AbstractContextManager[tensor_memory.TensorTracker]:
        return self._tracker(phases).following(layout.users_model(self.eager), self.batch)

    def read_memory(self) -> MemoryRead:
        phases, self._last = ["forward"], None
        if self.graphs():
            return MemoryRead(self._tracker(phases).unfollowed(self.eager), tensor_memory.COMPILED)
        with self.following(phases) as tracker, tracker:
            take_step(self, self.config.accumulate, phases.append)
        return MemoryRead(*tracker.memory())

    def layer_ranges(self) -> AbstractContextManager[Any]:
        # Hooks would break a compiled graph, or have it compiled again.
        return nullcontext() if self.graphs() else tracing.module_ranges(layout.users_model(self.eager))


class RunningWorkload:
    """A step as the settings see it when they are switched."""

    def __init__(self, step: TorchStep, config: Config, feeder: Feeder | None) -> None:
        self._step, self.config, self._forward = step, config, step.forward
        is_torchs = feeder and isinstance(feeder.batches, DataLoader) and hasattr(feeder.epoch, "_next_data")
        self.loaders = RunningLoaders(lambda: [(feeder.epoch, feeder.batches)] if feeder and is_torchs else [])

    def models(self) -> list[nn.Module]:
        return [self._step.eager]

    def optimizers(self) -> list[Any]:
        return [self._step.optimizer] if self._step.optimizer else []

    def wrap_calls(self, wrappers: Wrappers) -> None:
        self._step.forward = self._forward
        for make in wrappers:
            self._step.forward = partial(make(self._step.eager), self._step.forward)

    @contextmanager
    def scaling_loss(self) -> Iterator[None]:
        step = self._step
        step.scaler = torch.amp.GradScaler(torch.device(step.config.device).type, init_scale=FIRST_SCALE)
        with step.optimizer.register_step_post_hook(step.note_update):
            yield
        step.scaler = None
