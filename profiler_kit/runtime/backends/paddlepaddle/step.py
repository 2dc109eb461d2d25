"""One Paddle step, with phase marks in it."""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import paddle

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Compiler, Facts, Operators
from profiler_kit.core.messages import Effects, MemoryRead
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, Mark, checks, numerics
from profiler_kit.runtime.backends.paddlepaddle import flop_count, switches, tracing, workloads
from profiler_kit.runtime.device import Device

LOSS_SCALE = 1024


class PaddleStep:
    run: Callable[[Mark], Any]
    min_warmup_steps = 0

    def __init__(self, workload: Workload, config: Config) -> None:
        self.config, self.device = config, _device(on_gpu=config.device != "cpu")
        self.model, self.batch = workload.model, workloads.as_tensors(workload.batch)
        self.forward, self.autocast = workloads.forward_of(workload, config), workloads.autocast(config)
        self.optimizer = None if config.inference else workloads.optimizer_of(workload, config)
        self.scaler = paddle.amp.GradScaler(init_loss_scaling=LOSS_SCALE) if workloads.uses_scaler(config) else None
        (self.model.eval if config.inference else self.model.train)()
        self._eager_forward = self.model.forward
        workloads.convert(self.model, self.optimizer, config)
        self._last: Any = None
        self.run = self._infer if config.inference else self._train_first

    def feed(self, batch: Any) -> None:
        self.batch = workloads.as_tensors(batch)

    def _train(self, mark: Mark) -> Any:
        mark("forward")
        optimizer: Any = self.optimizer
        scaler, skipped = self.scaler, False
        with self.autocast():
            loss = self.forward(self.model, self.batch)
        mark("backward")
        (scaler.scale(loss) if scaler else loss).backward()
        mark("update")
        if scaler:
            scaler.step(optimizer)
            skipped = scaler._cache_founf_inf  # Paddle's spelling.
            scaler.update()
        else:
            optimizer.step()
        optimizer.clear_grad()
        self._last = loss
        return skipped

    def _infer(self, mark: Mark) -> None:
        mark("forward")
        self._last = None
        with paddle.no_grad(), self.autocast():
            self._last = self.forward(self.model, self.batch)

    def _train_first(self, mark: Mark) -> Any:
        """An ordinary step that also makes sure that there is something to train."""
        forward = self.forward
        self.forward = lambda model, batch: _checked_loss(forward(model, batch))
        skipped = self._train(mark)
        self.forward, self.run = forward, self._train
        return skipped

    def graphs(self) -> int:
        count = getattr(self.model.forward, "get_traced_count", None)
        return int(count()) if count else 0

    def is_finite(self) -> bool:
        last, self._last = self._last, None
        return all(bool(paddle.isfinite(each.astype("float32")).all()) for each in workloads.floating(last))

    def _weights(self) -> list[Any]:
        """The parameters. As in the other frameworks, BatchNorm's statistics do not count."""
        return [each for name, each in self.model.named_parameters() if not name.endswith(("._mean", "._variance"))]

    def parameters(self) -> int:
        return sum(math.prod(each.shape) for each in self._weights())

    def trained_parameters(self) -> int:
        trained = [] if self.config.inference else self._weights()
        return sum(math.prod(each.shape) for each in trained if not each.stop_gradient)

    def recipe(self) -> list[str]:
        config, level = self.config, workloads.amp_level(self.config)
        lines = [f"paddle.set_flags({flags})"] if (flags := switches.flags(config)) else []
        if config.memory_format == "channels_last":
            lines.append('# build the model, and its inputs, with data_format="NHWC"')
        if config.optimizer and not config.inference:
            name, rate = OPTIMIZERS[config.optimizer]
            lines.append(f"optimizer = paddle.optimizer.{name}({rate}, parameters=model.parameters())")
        if level == "O2":
            lines.append(f'paddle.amp.decorate(model, optimizer, level="O2", dtype="{config.dtype}")')
        if config.compile != "off":
            lines.append("model = paddle.jit.to_static(model, full_graph=True)")
        if self.scaler:
            lines.append(f"scaler = paddle.amp.GradScaler(init_loss_scaling={LOSS_SCALE})")
        if level:
            lists = "".join(f", {name}={value}" for name, value in switches.amp_lists(config).items())
            lines += ["# in each step:", f'with paddle.amp.auto_cast(level="{level}", dtype="{config.dtype}"{lists}):']
            lines.append("    loss = criterion(model(inputs), targets)")
        if self.scaler:
            lines += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
        return lines

    def read_back(self) -> Effects:
        config, graphs = self.config, self.graphs()
        dtypes, layouts = Counter[str](), Counter[str]()

        def note(layer: Any, inputs: Any, output: Any) -> None:
            dtypes.update(str(each.dtype).rpartition(".")[2] for each in workloads.floating(output))
            if layout := getattr(layer, "_data_format", None):
                layouts["channels_last" if layout.endswith("C") else "channels_first"] += 1

        self.model.forward = self._eager_forward
        hooks = [
            layer.register_forward_post_hook(note)
            for layer in self.model.sublayers(include_self=True)
            if getattr(getattr(layer, "weight", None), "ndim", 0) > 1 and not isinstance(layer, paddle.nn.Embedding)
        ]
        with paddle.no_grad(), self.autocast():
            self.forward(self.model, self.batch)
        for hook in hooks:
            hook.remove()
        idle = list(checks.without_effect(config, dtypes, layouts))
        idle += [checks.no_effect("set", said) for said in switches.without_effect(config)]
        if config.compile != "off" and not graphs:
            said = "Nothing was compiled, so this is an eager time. `loss` must call the model that it is given."
            idle.append(checks.no_effect("compile", said))
        elif config.compile == "off" and graphs:
            said = "--compile is off, but the model's own code calls to_static, so this is no eager time."
            idle.append(checks.no_effect("compile", said))
        facts = Facts(
            operators=Operators(dtypes=dict(dtypes), layouts=dict(layouts)),
            compiler=Compiler(graphs=graphs),
            optimizer=self.optimizer and type(self.optimizer).__name__,
            loss_scaling=bool(self.scaler and self.scaler.is_enable()),
            switches={"amp_level": workloads.amp_level(config), **switches.read(config)},
        )
        state = numerics.denormal_state(lambda values: 2 * paddle.to_tensor(values, place="cpu"))
        return Effects(facts, idle, environment=state, counts_apart=True)

    def count_flops(self) -> Effects:
        with self.autocast():
            flops, left_out = flop_count.count(
                partial(self.forward, self.model), self.batch, training=not self.config.inference
            )
        return Effects(Facts(), [], flops or None, left_out)

    def read_memory(self) -> MemoryRead:
        state = self.optimizer.state_dict() if self.optimizer else {}
        groups = (self._weights(), self.optimizer._parameter_list if self.optimizer else [], workloads.floating(state))
        return checks.weights_only(
            self.config, *(sum(x.size * x.element_size() for x in workloads.floating(group)) for group in groups)
        )

    def layer_ranges(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.graphs() else tracing.layer_ranges(self.model)


def _device(*, on_gpu: bool) -> Device:
    tracer = partial(tracing.PaddleTracer, on_gpu)
    if not on_gpu:
        return Device(start_tracer=tracer)
    gpu, stream = paddle.device, paddle.device.current_stream()
    return Device(
        is_gpu=True,
        new_event=lambda: gpu.Event(enable_timing=True),
        stream=lambda: stream,
        wait=gpu.synchronize,
        peak_memory=lambda: (gpu.max_memory_allocated(), gpu.max_memory_reserved()),
        reset_peak_memory=lambda: (gpu.reset_max_memory_allocated(), gpu.reset_max_memory_reserved()),
        start_tracer=tracer,
    )


def _checked_loss(loss: Any) -> Any:
    is_tensor = isinstance(loss, paddle.Tensor)
    return checks.check_loss(loss, is_tensor=is_tensor, has_gradient=is_tensor and not loss.stop_gradient)
