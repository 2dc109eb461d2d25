"""Sample a script's training: its data, its first step, and its state after several updates."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor, nn

from profiler_kit.core.config import Config
from profiler_kit.core.training_sample import LATER_EPOCHS, SNAPSHOT_STEPS, STEPS, Sampling, TrainingSample, Values
from profiler_kit.runtime.backends.pytorch import nest, patches
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.backends.pytorch.sampling import lost_writes, randomness, rounding, state, targets, users_code
from profiler_kit.runtime.backends.pytorch.sampling.loaders import LoaderSampler
from profiler_kit.runtime.backends.pytorch.settings import switches
from profiler_kit.runtime.backends.pytorch.settings.running import FIRST_SCALE
from profiler_kit.runtime.drivers.steps import StepFinder

Function = Callable[..., Any]

MOST_OUTPUTS = 64


class ScriptSampler:
    def __init__(self, steps: StepFinder, config: Config, sampling: Sampling) -> None:
        self._steps, self._config, self._rounded_to = steps, config, sampling.rounded_to
        self._first_step: dict[str, list[bytes]] = {"loss": [], "outputs": [], "gradients": []}
        self._states: dict[int, dict[str, Values]] = {0: {}}
        self._snapshots, self._losses = state.Snapshots(), list[float]()
        self._in_first_step = True
        self._draws_numbers = self._in_backward = False
        self._skipped, self._ranks = 0, 1
        self._dtypes: set[torch.dtype] = set()
        """Those of the weights, and of the autocasts that were entered."""

        self._bits = 23
        self._scale = 1.0
        """By which a GradScaler has multiplied the next backward's loss."""

        for_life = ExitStack()
        patches.require(patches.NUMERICS)
        patches.patch("torch.autograd._engine_run_backward", self._backward)
        patches.patch("torch.autocast.__enter__", self._note_autocast)
        patches.patch("torch.amp.GradScaler.scale", self._note_scale)
        randomness.align_draws(for_life, compiles=config.compiles)
        if self._rounded_to:
            rounding.round_in_layers(self._rounded_to, for_life)
        self._loaders = LoaderSampler(sampling, lambda: steps.loop.steps_seen, for_life)
        self._targets = targets.Targets(config, for_life)
        self._stack: lost_writes.Stack = []
        """Of a step, once a weight is channels_last."""

        self._for_life = for_life

    def attach(self, models: Models) -> None:
        self._models = models
        models.on_new.append(self._adopt)
        models.inspect = self._call

    def _adopt(self, model: Model, module: nn.Module) -> None:
        self._models.found_late |= any(map(nn.parameter.is_lazy, module.parameters()))
        randomness.switch_dropout_off(module)
        if not self._steps.loop.steps_seen:
            self._states[0] |= self._snapshots.take(state.of_model(model.name, module))
            self._states[0] |= self._snapshots.take(state.attributes_of(model.name, module))

    def _call(self, model: Model, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if "cudnn.benchmark" not in switches.given(self._config):
            torch.backends.cudnn.benchmark = False  # Its search may end on other kernels in each run.
        # The hooks that round do not reach into compiled code.
        rounds = self._rounded_to and (model.is_compiled or isinstance(model.module(), torch.jit.ScriptModule))
        if rounds:
            args, kwargs = rounding.round_all((args, kwargs), self._rounded_to)
        before = randomness.torch_state()
        output = call(*args, **kwargs)
        self._draws_numbers |= before != randomness.torch_state()
        kept = self._first_step["outputs"]
        if self._in_first_step and (torch.is_grad_enabled() or self._steps.inference) and len(kept) < MOST_OUTPUTS:
            kept += map(state.spread, nest.floating(output))
        return rounding.round_all(output, self._rounded_to) if rounds else output

    def _note_autocast(self, original: Function, context: Any) -> Any:
        if context._enabled:
            self._dtypes.add(context.fast_dtype)
        return original(context)

    def _note_scale(self, original: Function, scaler: Any, *args: Any, **kwargs: Any) -> Any:
        if scaler.get_scale() > FIRST_SCALE:
            scaler.load_state_dict(scaler.state_dict() | {"scale": FIRST_SCALE})
        self._scale = scaler.get_scale()
        return original(scaler, *args, **kwargs)

    def _backward(self, original: Function, outputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._in_backward or self._models.running or STEPS in self._states or targets.is_being_traced():
            return original(outputs, *args, **kwargs)
        self._in_backward = True
        try:
            gradients = original(outputs, *args, **kwargs)
        finally:
            self._in_backward = False
        scale, self._scale = self._scale, 1.0

        def unscaled(tensor: Tensor) -> Tensor:
            return tensor if scale == 1 else tensor.detach() / scale

        losses = [unscaled(each) for each in outputs if isinstance(each, Tensor) and each.numel() == 1]
        self._losses += [each.item() for each in losses if each.is_floating_point()]
        weights = {name: it.grad for name, (_, it) in self._tensors().items() if it.is_leaf and it.grad is not None}
        for name, gradient in weights.items():
            self._snapshots.note_gradient(name, unscaled(gradient))
        if self._in_first_step:
            self._first_step["loss"] += map(state.spread, losses)
            found = weights.values() or gradients or ()
            self._first_step["gradients"] = [state.spread(unscaled(each)) for each in found if each is not None]
        return gradients

    def _tensors(self, of: Callable[[str, nn.Module], state.Named] = state.of_model) -> state.Named:
        found: state.Named = {}
        for model in list(self._models.known.values()):
            if (module := model.module()) is not None:
                found |= of(model.name, module)
        return found

    def after_step(self, *, is_last: bool) -> bool:
        """Whether the sample is complete."""
        taken = self._steps.loop.steps_seen
        if STEPS not in self._states:
            self._note_step(min(taken, STEPS), is_last=is_last)
        if taken < STEPS:
            return False
        # Persistent workers would also miss what changes in a later epoch, such as the end of an augmentation.
        if self._config.persistent_workers != "on" or not self._loaders.have_persistent_workers():
            return True
        self._loaders.epoch_steps = 1
        return taken >= STEPS + LATER_EPOCHS

    def _note_step(self, taken: int, *, is_last: bool) -> None:
        if dist.is_available() and dist.is_initialized():
            self._ranks = dist.get_world_size()
        if self._in_first_step and self._models.found_late and taken == 1 and not is_last:
            # A model that was found only within its first call ran that as written. So its second step is the one.
            self._first_step = {name: [] for name in self._first_step}
        else:
            self._in_first_step = False
        self._skipped += bool(self._steps.loop.latest_step.skipped)
        if taken in (*SNAPSHOT_STEPS, STEPS) or is_last:
            tensors = state.with_others(self._tensors(), state.script_variables()) | self._tensors(state.attributes_of)
            self._states.setdefault(taken, self._snapshots.take(tensors))
            self._note_bits(weights := [each for kind, each in tensors.values() if kind == "weights"])
            if self._config.memory_format == "channels_last" and any(map(lost_writes.is_reordered, weights)):
                self._stack = self._stack or lost_writes.stack()

    def _note_bits(self, weights: list[Tensor]) -> None:
        """The script's own autocast or weights may be coarser than anything that the config asks for."""
        config = structs.replace(self._config, device=next((str(each.device) for each in weights), "cpu"))
        own = self._dtypes | {each.dtype for each in weights if each.is_floating_point()}
        self._bits = min([self._bits, rounding.mantissa_bits(config, switches.read()), *map(rounding.bits_of, own)])

    def sample(self, *, has_ended: bool, raised: str | None) -> TrainingSample:
        is_complete = STEPS in self._states
        if has_ended:
            self.after_step(is_last=True)
        else:
            self._steps.main = self._steps.thread = None  # What follows is no step of the script's.
            self._loaders.read_the_rest()
        return TrainingSample(
            bits=self._bits,
            first_step=self._first_step,
            ranks=self._ranks,
            steps=min(STEPS, self._steps.loop.steps_seen),
            states={} if self._steps.inference else self._states,
            losses=self._losses,
            loaders=self._loaders.records(),
            draws_numbers=self._draws_numbers,
            skipped_updates=self._skipped,
            files=users_code.imported_files(),
            doubts=[*self._targets.doubts(), *(lost_writes.doubts(self._stack) if self._stack else ())],
            raised=None if is_complete else raised,
        )
