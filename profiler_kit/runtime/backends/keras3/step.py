"""One Keras step. It is always Keras's own `train_step`: marked from within if eager, and timed whole if not."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, cast

from keras import ops

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.measurement import WHOLE_STEP, PhaseEstimate
from profiler_kit.core.messages import Effects, MemoryRead
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, Alive, Mark, phase_estimate
from profiler_kit.runtime.backends.keras3.layers import intercepted, named_layers
from profiler_kit.runtime.backends.keras3.training import Training
from profiler_kit.runtime.backends.keras3.workloads import floating, policy_of
from profiler_kit.runtime.device import Device, module_label

Forward = Callable[[Any], tuple[Any, list[Any]]]
"""From the data to the loss, and the model's outputs."""


class Engine(Protocol):
    """What the step needs from the framework beneath Keras."""

    device: Device
    can_mark: bool
    """Whether the clock can be read inside a step without changing the step."""

    def new_range(self, name: str) -> AbstractContextManager[Any]: ...

    def train_function(self, trainer: Any) -> Callable[[Any], Any]:
        """The trainer's own step, as `fit` runs it."""

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]: ...
    def without_gradients(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]: ...

    def differentiated(self, forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
        """Compiled, from the data to what `forward` gives and the gradients of `scale` times the loss."""

    def graphs(self) -> int:
        """How many graphs were compiled so far."""

    def recipe(self) -> list[str]: ...

    def read_back(self, forward: Forward, data: Any, weights: list[Any]) -> Effects:
        """What took effect in one pass. Without `weights`, the pass is inference."""

    def read_memory(self, step: "KerasStep") -> MemoryRead: ...


class _Unchanged(NamedTuple):
    """Whether an update was skipped, by the optimizer's count. It is read lazily, since that waits for the device."""

    before: Any
    after: Any

    def __bool__(self) -> bool:
        return int(self.before) == int(self.after)


class KerasStep:
    min_warmup_steps = 0

    def __init__(self, workload: Workload, config: Config, engine: Engine) -> None:
        self.config, self.engine = config, engine
        self.device, self.graphs = engine.device, engine.graphs
        self.training = training = Training(workload, config)
        self.feed, self.batch = training.feed, training.batch
        training.build(engine.without_gradients)
        self._last: Any = None
        self._mark: Mark = lambda phase: None
        self._first_phase, self._scaling = "forward", config.uses_scaler
        if config.inference:
            self._function = engine.without_gradients(engine.compiled(training.predict))
            return

        self.optimizer = training.add_optimizer()
        self._updates = ops.copy(self.optimizer.iterations)
        self._function = engine.train_function(training.trainer)
        if config.compile == "off" and not training.own_step and engine.can_mark:
            # `train_step` scales the loss once forward is over, and applies the gradients once backward is.
            self.optimizer.scale_loss = self._marked("backward", self.optimizer.scale_loss)
            self.optimizer.apply = self._marked("update", self.optimizer.apply)
        else:
            self._first_phase = WHOLE_STEP

    def _marked(self, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def marked(*args: Any, **kwargs: Any) -> Any:
            self._mark(phase)
            return method(*args, **kwargs)

        return marked

    def run(self, mark: Mark) -> Any:
        mark(self._first_phase)
        self._mark, self._last = mark, None
        self._last = self._function(self.training.data)
        if not self._scaling:
            return False
        before, self._updates = self._updates, ops.copy(self.optimizer.iterations)
        return _Unchanged(before, self._updates)

    def is_finite(self) -> bool:
        last, self._last = self._last, None
        if not self.config.inference:
            last = last.get("loss", last)
        values = [ops.all(ops.isfinite(each)) for each in floating(last)]
        finite = math.isfinite(last) if isinstance(last, float) else all(map(bool, values))
        if not self.config.inference:
            self.training.trainer.reset_metrics()  # The loss is a running mean.
        return finite

    def parameters(self) -> int:
        """The number of parameters, frozen or not. As in the other frameworks, BatchNorm's statistics do not count."""
        return sum(math.prod(each.shape) for each in self.variables()[0])

    def trained_parameters(self) -> int:
        return sum(math.prod(each.shape) for each in self.variables()[1])

    def recipe(self) -> list[str]:
        config, lines = self.config, []
        if config.dtype != "float32":
            lines.append(f'keras.mixed_precision.set_global_policy("{policy_of(config)}")')
        if config.memory_format == "channels_first":
            lines.append('keras.config.set_image_data_format("channels_first")')
        if lines:
            lines.insert(0, "# before building the model:")
        if config.optimizer and not config.inference:
            lines.append("optimizer = keras.optimizers.{}({})".format(*OPTIMIZERS[config.optimizer]))
        return lines + self.engine.recipe()

    def _forward(self, data: Any) -> tuple[Any, list[Any]]:
        training = self.training
        return (training.predict if self.config.inference or training.own_step else training.loss)(data), []

    def estimate_phases(self, alive: Alive) -> PhaseEstimate:
        if self.training.own_step:
            raise Unsupported("the model has a train_step of its own, whose parts and FLOPs profkit cannot tell.")
        engine, data, weights = self.engine, self.training.data, self.training.trainer.trainable_weights
        forward, gradients = engine.compiled(self._forward), engine.differentiated(self._forward, weights, 1.0)
        found = [(each, weight) for each, weight in zip(gradients(data)[1], weights, strict=True) if each is not None]
        # Nearly zero, so that one gradient applied over and over leaves the weights fit for the trace.
        small = [1e-6 * ops.convert_to_tensor(each) for each, _ in found]
        trained = [weight for _, weight in found]
        update = engine.without_gradients(engine.compiled(lambda given: self.optimizer.apply(given, trained)))
        parts = phase_estimate.PhaseFunctions(
            lambda: self._function(data), lambda: forward(data), lambda: gradients(data), lambda: update(small)
        )
        return phase_estimate.estimate(parts, self.device, alive)

    def read_back(self) -> Effects:
        config, training = self.config, self.training
        weights = [] if config.inference or training.own_step else training.trainer.trainable_weights
        effects = self.engine.read_back(self._forward, training.data, weights)
        if training.own_step:
            effects.flops_per_step, effects.flops_left_out = None, []
            effects.why_no_flops = "The model has a train_step of its own, whose FLOPs profkit cannot tell."
        inner = None if config.inference else getattr(self.optimizer, "inner_optimizer", self.optimizer)
        effects.facts.switches["policy"] = training.model.dtype_policy.name
        effects.facts.optimizer = inner and type(inner).__name__
        effects.facts.loss_scaling = inner is not None and inner is not self.optimizer
        return effects

    def variables(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The weights, those of them that are trained, and the optimizer's."""
        layers = named_layers(self.training.model)
        weights = list({id(each): each for _, layer in layers for each in layer._trainable_variables}.values())
        if self.config.inference:
            return weights, [], []
        return weights, self.training.trainer.trainable_weights, self.optimizer.variables

    def read_memory(self) -> MemoryRead:
        self._last = None
        return self.engine.read_memory(self)

    def following(self, phases: list[str]) -> Any:
        """A context that tracks the step's tensors. Only Keras on torch has it."""
        return cast(Any, self.engine).following(self, phases)

    def layer_ranges(
        self, new_range: Callable[[str, Any], AbstractContextManager[Any]] | None = None
    ) -> AbstractContextManager[Any]:
        layers = list(named_layers(self.training.model))
        paths = {id(layer): path for path, layer in layers}
        new_range = new_range or (lambda path, layer: self.engine.new_range(module_label(path, layer)))

        def in_range(layer: Any, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with new_range(paths[id(layer)], layer):
                return call(*args, **kwargs)

        eager = self.config.compile == "off"
        return intercepted((layer for _, layer in layers), in_range) if eager else nullcontext()
