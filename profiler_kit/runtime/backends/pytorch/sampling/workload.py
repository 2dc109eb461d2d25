"""Sample a torch workload's training: its data, its first step, and its state after several updates."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from profiler_kit.core.config import Config
from profiler_kit.core.training_sample import SNAPSHOT_STEPS, STEPS, Sampling, TrainingSample, Values
from profiler_kit.runtime.backends import Alive, Build, numerics, take_step
from profiler_kit.runtime.backends.pytorch import nest, patches
from profiler_kit.runtime.backends.pytorch.sampling import randomness, rounding, state, targets
from profiler_kit.runtime.backends.pytorch.sampling.loaders import LoaderSampler
from profiler_kit.runtime.backends.pytorch.settings import for_workloads, switches
from profiler_kit.runtime.backends.pytorch.step import TorchStep
from profiler_kit.runtime.backends.pytorch.workloads import forward_of

STEPS_ON_ONE_BATCH = 6
"""Enough for a gradient to pass several layers that start at zero."""


def sample(build: Build, config: Config, sampling: Sampling, alive: Alive) -> TrainingSample:
    patches.require(patches.NUMERICS)
    with ExitStack() as undo:
        taken = 0
        loaders = LoaderSampler(sampling, lambda: taken, undo)
        regression = targets.Targets(config, undo)
        workload, next_batch = build(config)
        randomness.align_draws(undo, compiles=config.compiles)
        model, batch = for_workloads.place(workload, config)
        randomness.switch_dropout_off(model)
        norms = [each for each in model.modules() if isinstance(each, _BatchNorm)]
        frozen = [each for each in norms if each.training and not sampling.trains_norms]
        for norm in frozen:
            norm.eval()
        forward = forward_of(workload, inference=config.inference)
        _calibrate(norms, lambda: forward(model, nest.map_tensors(torch.clone, batch)))
        if sampling.rounds_weights:
            _round_weights(model, sampling.rounded_to)
        step = TorchStep(workload, config)
        for norm in frozen:  # The step has put the whole model into training mode.
            norm.eval()
        if sampling.rounded_to:
            rounding.round_in_layers(sampling.rounded_to, undo)
        first_step, scale, draws_numbers = _first_step(step, model, sampling, alive)
        for norm in frozen:
            norm.train()
        if step.scaler:  # Its usual scale would skip the first updates.
            step.scaler = torch.amp.GradScaler(torch.device(config.device).type, init_scale=min(scale, 2.0**10))

        def feed() -> None:
            alive()
            if next_batch:
                step.feed(next_batch())

        def mark(phase: str) -> None:
            for name, (_, weight) in state.of_model("model", model).items() if phase == "update" else ():
                if weight.is_leaf and weight.grad is not None:
                    snapshots.note_gradient(name, _whole(weight.grad))

        snapshots, losses = state.Snapshots(), []
        states, skipped = {0: _snapshot(snapshots, model)}, 0
        last = STEPS if next_batch else 0 if config.inference else STEPS_ON_ONE_BATCH
        while taken < last:
            skipped += bool(take_step(step, config.accumulate, mark, feed))
            taken += 1
            losses += [] if config.inference else [step.latest_loss()]
            if sampling.rounds_weights:
                _round_weights(model, sampling.rounded_to)
            if taken in (*SNAPSHOT_STEPS, last):
                states[taken] = _snapshot(snapshots, model)
        loaders.read_the_rest()
        own = [rounding.bits_of(each.dtype) for each in model.parameters() if each.is_floating_point()]
        return TrainingSample(
            bits=min([rounding.mantissa_bits(config, switches.read()), *own]),
            first_step=first_step,
            ranks=config.ranks,
            steps=max(1, taken),
            states={} if config.inference else states,
            losses=losses,
            loaders=loaders.records(),
            draws_numbers=draws_numbers,
            skipped_updates=skipped,
            doubts=list(regression.doubts()),
        )


def _first_step(
    step: TorchStep, model: nn.Module, sampling: Sampling, alive: Alive
) -> tuple[dict[str, list[bytes]], float, bool]:
    """Also gives the loss scale that it took, and whether it drew random numbers."""
    buffers = [(each, each.clone()) for each in model.buffers() if each.layout == torch.strided]
    # A CUDA graph warms up and is recorded before its replays.
    scales = [1.0] * 2 * step.cuda_graphs + list(numerics.loss_scales(step.config))
    for attempt, scale in enumerate(scales):
        alive()
        for buffer, value in buffers if attempt else ():
            buffer.copy_(value)
        randomness.seed(randomness.GLOBAL, "first step")
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed(0)
        if step.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        before = randomness.torch_state()
        found = _measure(step, model, scale, sampling.rounded_to)
        model.zero_grad()
        is_finite = all(np.isfinite(np.frombuffer(each, np.float32)).all() for each in found.get("gradients", []))
        if is_finite and attempt >= 2 * step.cuda_graphs:
            break
    return found, scale, before != randomness.torch_state()


def _measure(step: TorchStep, model: nn.Module, scale: float, rounded_to: int) -> dict[str, list[bytes]]:
    outputs: list[bytes] = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.extend(state.spread(_whole(tensor)) for tensor in nest.floating(output))

    batch = nest.map_tensors(torch.clone, step.batch)  # The model may write to its input.
    is_scripted = isinstance(step.model, torch.jit.ScriptModule)
    if is_scripted and rounded_to:  # The hooks that round do not reach into it.
        batch = rounding.round_all(batch, rounded_to)
    # On a compiled model the hook sits on the wrapper, outside the graph.
    hook = nullcontext() if is_scripted else step.model.register_forward_hook(keep)
    with hook, torch.set_grad_enabled(not step.config.inference), step.autocast or nullcontext():
        result = step.forward(step.model, batch)
    if step.config.inference:
        return {"outputs": outputs or [state.spread(tensor) for tensor in nest.floating(result)]}
    (result * scale).backward()
    weights = [each for each in model.parameters() if each.requires_grad]
    gradients = [_whole(torch.zeros_like(each) if each.grad is None else each.grad) for each in weights]
    return {
        "loss": [state.spread(result)],
        "outputs": outputs,
        "gradients": [state.spread(each.to_dense() / scale) for each in gradients],
    }


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _snapshot(snapshots: state.Snapshots, model: nn.Module) -> dict[str, Values]:
    tensors = state.of_model("model", model) | state.attributes_of("model", model)
    return snapshots.take({name: (kind, _whole(it)) for name, (kind, it) in tensors.items()})


def _round_weights(model: nn.Module, bits: int) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.data.copy_(rounding.rounded(tensor.data, bits))


def _calibrate(norms: list[Any], run: Callable[[], Any]) -> None:
    """Scale BatchNorm to this batch. With fresh statistics, deep models' outputs vanish or overflow.

    The mean stays in. Taking it off magnifies rounding at every layer: sound bf16 outputs of ResNet-50 are
    then 56% off instead of 0.7%, and any fault could hide behind that.
    """

    def remember(norm: Any, inputs: tuple[Tensor, ...]) -> None:
        if norm.running_mean is not None:
            norm.running_mean.zero_()
            norm.running_var.fill_(inputs[0].float().square().mean())

    if norms:
        with ExitStack() as hooks, torch.no_grad():
            for norm in norms:
                hooks.enter_context(norm.register_forward_pre_hook(remember))
            run()
