"""The backend for Keras on torch: the step is Keras's, and the runtime is the PyTorch backend's."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

os.environ["KERAS_BACKEND"] = "torch"
# Keras asks for a GPU as it is imported. Asked this way, CUDA stays unstarted, and workers can be forked.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
# Keras loads TensorFlow if it can, whose native libraries clash with Triton's.
sys.modules["tensorflow"] = None  # type: ignore[assignment]

import keras
import torch

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.core.memory import PARAMETERS
from profiler_kit.core.messages import Effects, Machine, MemoryRead
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import Alive, Build, checks, rebuilt_workload
from profiler_kit.runtime.backends.keras3 import workloads
from profiler_kit.runtime.backends.keras3.checked_workload import CheckedKerasWorkload
from profiler_kit.runtime.backends.keras3.step import Forward, KerasStep
from profiler_kit.runtime.backends.pytorch import backend as pytorch, tensor_memory, tracing
from profiler_kit.runtime.backends.pytorch.device import device_of
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.backends.pytorch.settings import compile, for_workloads, switches, table
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe

forkable = True
given, explain = pytorch.given, pytorch.explain
as_workload = workloads.as_workload

_for_life = ExitStack()
_NO_MODULES = torch.nn.Module()
"""torch's own paths within a Keras model say nothing to its author."""


def describe() -> Machine:
    found = pytorch.describe()
    found.environment |= {"keras": keras.__version__, "keras-torch": f"{keras.__version__} on {torch.__version__}"}
    found.classifiers = workloads.applications()
    return found


def configure(config: Config, memory_limit_bytes: int | None) -> None:
    pytorch.configure(config, memory_limit_bytes)
    workloads.configure(config)
    _for_life.enter_context(keras.device(config.device))


def prepare(workload: Workload, config: Config) -> KerasStep:
    return KerasStep(workload, config, TorchEngine(config))


def sample(build: Build, config: Config, sampling: Sampling, alive: Alive) -> TrainingSample:
    own = switches.read()

    def subject(config: Config) -> CheckedKerasWorkload:
        switches.apply(own)
        return CheckedKerasWorkload(build(config)[0], config, TorchEngine(config))

    return rebuilt_workload.sample(subject, config, sampling, alive)


class TorchEngine:
    can_mark = True
    graphs = staticmethod(tracing.graphs)
    new_range = staticmethod(torch.profiler.record_function)

    def __init__(self, config: Config) -> None:
        for_workloads.check_supported(config)
        checks.check_axes(config, table.PROCESS_WIDE)
        table.apply_to_process(config)
        self._config, self.device = config, device_of(torch.device(config.device))
        self._compiler: Compiler | None = None

    def train_function(self, trainer: Any) -> Callable[[Any], Any]:
        trainer.jit_compile = self._config.compile != "off"
        trainer.steps_per_execution = 1
        trainer.make_train_function(force=True)
        trainer.train()
        trainer.zero_grad()  # Keras registers its weights with torch on first use, which would break the graph.
        function = trainer.train_function
        return lambda data: function([data])

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return function if self._config.compile == "off" else torch.compile(function)

    def without_gradients(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return torch.no_grad()(function)

    def differentiated(self, forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
        # Kept from the timed steps, because the estimate of the phases compiles graphs of its own.
        self._compiler = compile.compiler_state()
        compiled = self.compiled(forward)

        def run(data: Any) -> Any:
            loss, outputs = compiled(data)
            values = [weight.value for weight in weights]
            return (loss, outputs), torch.autograd.grad(loss * scale, values, allow_unused=True)

        return run

    def recipe(self) -> list[str]:
        recipe = Recipe(None)
        for setting in table.PROCESS_WIDE.values():
            setting.write(self._config, recipe)
        return recipe.before + ([] if self._config.compile == "off" else ["model.compile(..., jit_compile=True)"])

    def _tracker(self, step: KerasStep, phases: list[str]) -> tensor_memory.TensorTracker:
        weights, trained, state = ([each.value for each in group] for group in step.variables())
        tracker = tensor_memory.TensorTracker(
            torch.device(self._config.device), lambda: trained, lambda: state, lambda: phases[-1]
        )
        for variable, value in zip(step.variables()[0], weights, strict=True):
            for storage in tracker.hold([value], PARAMETERS):
                storage.name = variable.path
        tracker.hold(each.value for each in step.training.model.variables)
        return tracker

    @contextmanager
    def following(self, step: KerasStep, phases: list[str]) -> Iterator[tensor_memory.TensorTracker]:
        with (
            self._tracker(step, phases).following(_NO_MODULES, step.batch) as tracker,
            step.layer_ranges(tracker.within),
        ):
            yield tracker

    def read_memory(self, step: KerasStep) -> MemoryRead:
        phases = ["forward"]
        if self._config.compile != "off":
            return MemoryRead(self._tracker(step, phases).unfollowed(), tensor_memory.COMPILED)
        with self.following(step, phases) as tracker, tracker:
            step.run(phases.append)
        return MemoryRead(*tracker.memory())

    def read_back(self, forward: Forward, data: Any, weights: list[Any]) -> Effects:
        compiler = self._compiler or compile.compiler_state()
        with OperatorCounts() as counts, torch.set_grad_enabled(bool(weights)):
            result, _ = forward(data)
            if weights:
                torch.autograd.grad(result, [weight.value for weight in weights], allow_unused=True)
        return for_workloads.verify(self._config, counts, compiler, None, Facts())
