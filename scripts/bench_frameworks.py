"""Is the reported step that of each framework's own plain loop? Both run in one process, on one model, in turns."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from bench_common import bare_ms, in_turns, print_machine, ratio

from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.measurement import WHOLE_STEP
from profiler_kit.runtime import backends
from profiler_kit.runtime.drivers.workload import WorkloadLoop
from profiler_kit.runtime.worker import builders

MODES = [(name, mode) for name in ("tensorflow", "keras-torch", "paddle") for mode in FRAMEWORKS[name].compile_modes]


def plain_tensorflow(workload: Any, config: Config) -> Callable[[], object]:
    """The custom training loop of TensorFlow's guides."""
    import tensorflow as tf

    model, (images, labels) = workload.model, map(tf.constant, workload.batch)

    def step(images: Any, labels: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.loss(labels, model(images, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    function = step if config.compile == "off" else tf.function(step, jit_compile=config.compile == "xla")
    return lambda: function(images, labels)


def plain_keras_torch(workload: Any, config: Config) -> Callable[[], object]:
    import torch

    batch = list(map(torch.as_tensor, workload.batch))
    return lambda: workload.model.train_on_batch(*batch)


def plain_paddle(workload: Any, config: Config) -> Callable[[], object]:
    optimizer = workload.optimizer(workload.model.parameters())

    def step() -> None:
        workload.loss(workload.model, workload.batch).backward()
        optimizer.step()
        optimizer.clear_grad()

    return step


def measure(framework: str, mode: str, threads: int, seconds: float) -> str:
    model = "resnet50" if framework == "paddle" else "unet"
    config = Config(
        model=model,
        framework=framework,
        compile=mode,
        memory_format=FRAMEWORKS[framework].memory_format,
        threads=threads,
        input_shape=(3, 64, 64),
        args={"width": 8} | ({"levels": 2} if model == "unet" else {}),
    )
    backend, source = backends.load(framework), catalog.source_of(model, framework)
    backend.configure(config, None)
    workload = builders.build(builders.find_builder(source), source, config)
    step: Any = backend.prepare(workload, config)
    loop = WorkloadLoop(step)
    step_ms = loop.warm_up(None).step_ms
    plain = globals()[f"plain_{framework.replace('-', '_')}"](workload, config)
    bare_ms(plain, 5)

    logs, inside = in_turns(loop, plain, step_ms, seconds)
    phases = f"marked phases / wall clock {inside:.3f}"
    if WHOLE_STEP in loop.time(1).block.phase_ms:
        phases = f"estimated phases / step {step.estimate_phases(lambda: None).sum_over_step:.2f}"
    return f"{framework:12}{mode:4}{step_ms:6.0f} ms  reported / plain {ratio(logs)}  {phases}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each figure")
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    print_machine()
    for framework, mode in MODES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(pool.submit(measure, framework, mode, options.threads, options.seconds).result(), flush=True)


if __name__ == "__main__":
    main()
