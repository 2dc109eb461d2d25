"""One PyTorch step, with phase marks in it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.utils import counters

from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained
from profiler_kit.core.messages import Effects, Trace
from profiler_kit.core.result import COMMUNICATION
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import TRAINING, Health, Mark, Run, checks, nests
from profiler_kit.runtime.backends.pytorch import convert, effects, knobs, nest, parallel, recipe, runtime, tracing
from profiler_kit.runtime.backends.pytorch.autograd import when_computed
from profiler_kit.runtime.backends.pytorch.counting import Census
from profiler_kit.runtime.backends.pytorch.setup import gpu_ids
from profiler_kit.runtime.backends.pytorch.workloads import forward_of, optimizer_of
from profiler_kit.runtime.backends.torch_tracing import module_ranges


class TorchStep:
    phases: tuple[str, ...]
    run: Callable[[Mark], None]

    def __init__(self, workload: Workload, config: Config) -> None:
        convert.check_supported(config)
        # After the build, so that the config wins over whatever the model's own code set.
        knobs.apply(knobs.wanted(config))
        torch.set_num_threads(config.threads)
        self.config = config
        self.device = torch.device(config.device)
        self.clock = runtime.clock_for(self.device)
        self.gpu_ids = gpu_ids(self.device)
        self.cuda_graphs = convert.uses_cuda_graphs(config)
        self.min_warmup_steps = 3 if self.cuda_graphs else 0  # They warm up, record, then replay.

        model, batch = convert.place(workload, config)
        self._parameters = sum(parameter.numel() for parameter in model.parameters())
        self._convert = convert.converter(model, config)
        self.eager, self.batch = convert.convert(model, batch, config)
        self.shared = parallel.wrap(self.eager, self.device) if config.ranks > 1 else None
        self.model = convert.compiled(self.eager if self.shared is None else self.shared, config)
        self.forward = forward_of(workload, inference=config.inference)
        self.autocast = convert.autocast(config)
        self._last: Any = None
        self._updates: list[Tensor | bool] = []
        self._graphs = counters["stats"]["unique_graphs"]
        self.optimizer: Any = None
        self.scaler: Any = None
        if config.inference:
            self.phases, self.run = ("forward",), self._infer
            return

        self.phases = TRAINING if self.shared is None else ("forward", "backward", COMMUNICATION, "update")
        self.run = self._train_first
        self.optimizer = optimizer_of(workload, self.eager, config.optimizer)
        self.trained = [parameter for group in self.optimizer.param_groups for parameter in group["params"]]
        self.clip = workload.clip_grad_norm
        if config.uses_scaler:
            self.scaler = torch.amp.GradScaler(self.device.type)
            self.optimizer.register_step_post_hook(self._note_update)

    def feed(self, batch: Any) -> None:
        # As in a good loop, the copy from pinned memory does not hold up the host.
        self.batch = nest.map_tensors(lambda tensor: self._convert(tensor.to(self.device, non_blocking=True)), batch)

    def _train(self, mark: Mark) -> None:
        optimizer, scaler = self.optimizer, self.scaler
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with self.autocast:
            loss = self.forward(self.model, self.batch)
        mark()
        scaled = scaler.scale(loss) if scaler else loss
        if self.shared is not None:
            when_computed(scaled, mark)
        scaled.backward()
        mark()
        if self.clip is not None:
            if scaler:
                scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self.trained, self.clip)
        if scaler:
            self._updates.append(True)  # Skipped, unless the optimizer's hook says otherwise.
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        optimizer.zero_grad()
        self._last = loss
        mark()

    def _infer(self, mark: Mark) -> None:
        self._last = None  # Holding the last outputs through this step would raise its peak memory.
        if self.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad(), self.autocast:
            self._last = self.forward(self.model, self.batch)
        mark()

    def _train_first(self, mark: Mark) -> None:
        """An ordinary step that also makes sure that there is something to train."""
        forward = self.forward
        phases = iter(self.phases)

        def checking_mark() -> None:
            if next(phases) == "backward" and all(parameter.grad is None for parameter in self.trained):
                raise NothingTrained("No parameter of the optimizer got a gradient. Look for a detach().")
            mark()

        self.forward = lambda model, batch: _checked_loss(forward(model, batch))
        self._train(checking_mark)
        self.forward, self.run = forward, self._train

    def _note_update(self, optimizer: Any, *_: Any) -> None:
        # A fused optimizer is always called, and skips on the device. Its flag is read after the block.
        found_inf = getattr(optimizer, "found_inf", None)
        self._updates[-1] = False if found_inf is None else found_inf

    def health(self) -> Health:
        skipped = [index for index, flag in enumerate(self._updates) if bool(flag)]
        finite = all(bool(tensor.isfinite().all()) for tensor in nest.floating(self._last))
        graphs = counters["stats"]["unique_graphs"]
        health = Health(skipped, finite, graphs - self._graphs)
        self._updates, self._graphs, self._last = [], graphs, None
        return health

    def parameters(self) -> int:
        return self._parameters

    def input_shapes(self) -> list[list[int]]:
        return [list(tensor.shape) for tensor in nest.tensors(self.batch)]

    def samples_per_step(self) -> int | None:
        return nests.samples_in(self.batch, self.input_shapes(), self.config.samples)

    def recipe(self) -> list[str]:
        return recipe.lines(self.config, self.eager)

    def reset_peak_memory(self) -> None:
        # A replayed CUDA graph allocates nothing: what it uses shows only while it is recorded.
        if not self.cuda_graphs:
            runtime.reset_peak_memory(self.device)

    def peak_memory(self) -> tuple[int | None, int | None]:
        return runtime.peak_memory(self.device)

    def read_back(self) -> Effects:
        # Taken first: the census runs the model again, which may move the compiler's counters.
        compiler = effects.compiler_state()
        census = Census()
        with census:
            with torch.set_grad_enabled(not self.config.inference), self.autocast:
                output = self.forward(self.eager, self.batch)
            if not self.config.inference:
                output.backward()
        self.eager.zero_grad()
        found = effects.judge(self.config, census, compiler, self.optimizer, self.samples_per_step())
        if self.shared is not None and not parallel.has_synchronised(self.shared):
            apart = "The ranks exchanged no gradients. `loss` must call the model that it is given."
            found.findings += checks.as_findings(apart)
        return found

    def trace(self, run: Run, phases: tuple[str, ...], request: Trace, alive: Mark) -> None:
        # Hooks would break a compiled graph, or have it compiled again.
        with nullcontext() if self._graphs else module_ranges(convert.users_model(self.eager)):
            tracing.capture(run, phases, self.device, request, alive)


def _checked_loss(loss: Any) -> Tensor:
    checks.check_loss(loss, is_tensor=isinstance(loss, Tensor))
    if not loss.requires_grad:
        raise NothingTrained("The loss depends on no trainable parameter. Look for a detach() or no_grad().")
    return loss
