"""How TensorFlow runs and compiles a Keras step."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Compiler, Facts, Operators
from profiler_kit.core.messages import Effects, MemoryRead
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.keras3.step import Forward, KerasStep
from profiler_kit.runtime.backends.keras_tensorflow import setup
from profiler_kit.runtime.backends.keras_tensorflow.device import device_of, environment
from profiler_kit.runtime.backends.keras_tensorflow.graphs import GraphCounts


class TensorFlowEngine:
    new_range = staticmethod(tf.profiler.experimental.Trace)

    def __init__(self, config: Config) -> None:
        self._config, self._on_gpu = config, config.device != "cpu"
        self.device, self.can_mark = device_of(on_gpu=self._on_gpu), not self._on_gpu
        self._step: Any = None

    def train_function(self, trainer: Any) -> Callable[[Any], Any]:
        return self.compiled(trainer.train_step)

    def compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if self._config.compile == "off":
            return function
        compiled: Callable[..., Any] = tf.function(function, jit_compile=self._config.compile == "xla")
        self._step = self._step or compiled  # The first is the one that is timed.
        return compiled

    def without_gradients(self, function: Callable[[Any], Any]) -> Callable[[Any], Any]:
        return function

    def differentiated(self, forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
        return self.compiled(_with_gradients(forward, weights, scale))

    def graphs(self) -> int:
        return int(self._step.experimental_get_tracing_count()) if self._step else 0

    def recipe(self) -> list[str]:
        config, settings = self._config, setup.given(self._config)
        lines = ["tf.config.experimental.enable_op_determinism()"] if settings.pop("deterministic", False) else []
        if options := {name.partition(".")[2]: value for name, value in settings.items()}:
            lines.append(f"tf.config.optimizer.set_experimental_options({options})")
        if config.precision == "fp32-strict":
            lines.append("tf.config.experimental.enable_tensor_float_32_execution(False)")
        mode = "run_eagerly=True" if config.compile == "off" else f"jit_compile={config.compile == 'xla'}"
        return [*lines, f"model.compile(..., {mode})"]

    def read_memory(self, step: KerasStep) -> MemoryRead:
        sizes = (sum(math.prod(x.shape) * tf.as_dtype(x.value.dtype).size for x in group) for group in step.variables())
        return checks.weights_only(self._config, *sizes)

    def read_back(self, forward: Forward, data: Any, weights: list[Any]) -> Effects:
        config, asked = self._config, setup.given(self._config)
        function = _with_gradients(forward, weights, 1.0) if weights else forward
        counts = GraphCounts(tf.function(function).get_concrete_function(data).graph)
        options = tf.config.optimizer.get_experimental_options()
        graphs = 0 if tf.config.functions_run_eagerly() else self.graphs()
        facts = Facts(
            operators=Operators(dtypes=dict(counts.dtypes), layouts=dict(counts.layouts)),
            compiler=Compiler(graphs=graphs, xla=bool(graphs and self._step._jit_compile), xla_calls=counts.xla_calls),
            threads=tf.config.threading.get_intra_op_parallelism_threads(),
            switches={
                "inter_op_threads": tf.config.threading.get_inter_op_parallelism_threads(),
                "tf32": tf.config.experimental.tensor_float_32_execution_enabled() if self._on_gpu else None,
                **{name: options.get(name.partition(".")[2], value) for name, value in asked.items()},
            },
        )
        idle = list(checks.without_effect(config, counts.dtypes, counts.layouts))
        if config.compile != "off" and not graphs:
            said = "Nothing was compiled, so this is an eager time: the model's code runs functions eagerly."
            idle.append(checks.no_effect("compile", said))
        if counts.xla_calls and config.compile != "xla":
            said = (
                f"--compile {config.compile} is not all that ran: {counts.xla_calls} call(s) in the step are compiled "
                "by XLA all the same. Keras does that to grouped convolutions, and to channels_first ones on a CPU."
            )
            idle.append(checks.no_effect("compile", said))
        if config.compile != "on":
            idle += [
                checks.no_effect("set", f"{name} changed nothing: it applies to --compile on.")
                for name in asked
                if "grappler" in name
            ]
        return Effects(facts, idle, counts.flops or None, sorted(counts.left_out), environment())


def _with_gradients(forward: Forward, weights: list[Any], scale: float) -> Callable[[Any], Any]:
    def run(data: Any) -> Any:
        with tf.GradientTape() as tape:
            loss, outputs = forward(data)
            scaled = loss * scale
        return (loss, outputs), tape.gradient(scaled, weights)

    return run
