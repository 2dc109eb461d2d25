"""TensorFlow's device and profiler, as the recorder needs them. Workloads and watched loops share them."""

import re
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.python.client import device_lib
from tensorflow.python.eager import context

from profiler_kit.core.messages import Trace, Traced
from profiler_kit.core.paths import XSPACE_FILE
from profiler_kit.runtime.backends.numerics import denormal_state
from profiler_kit.runtime.device import Device


def device_of(*, on_gpu: bool, watched: bool = False) -> Device:
    """The device for the recorder. TensorFlow has no events to time with."""
    if not on_gpu:
        return Device(start_tracer=TensorFlowTracer)
    return Device(
        is_gpu=True,
        # Listing the cards ignores those that a script has hidden, and would open them.
        gpu_ids=() if watched else tuple(name for card in cards() for name in card["ids"]),
        wait=tf.test.experimental.sync_devices,
        peak_memory=lambda: (tf.config.experimental.get_memory_info("GPU:0")["peak"], None),
        reset_peak_memory=lambda: tf.config.experimental.reset_memory_stats("GPU:0"),
        start_tracer=TensorFlowTracer,
    )


def environment() -> dict[str, bool]:
    with tf.device("CPU"):
        return denormal_state(lambda values: tf.multiply(values, 2))


def cards() -> list[dict[str, Any]]:
    """The visible GPUs. Only this description tells the bus id, by which the driver knows them."""
    found = []
    # Without this process's config, it would open the hidden cards too, and give two cards one name.
    for device in (
        device_lib.list_local_devices(context.context().config) if tf.config.get_visible_devices("GPU") else ()
    ):
        if device.device_type == "GPU":
            facts = dict(re.findall(r"(name|pci bus id): ([^,]+)", device.physical_device_desc))
            ids = [facts["pci bus id"]] if "pci bus id" in facts else []
            found.append({"name": facts.get("name", "GPU"), "memory_bytes": device.memory_limit, "ids": ids})
    return found


class TensorFlowTracer:
    new_range = staticmethod(tf.profiler.experimental.Trace)

    def __init__(self, request: Trace) -> None:
        self.steps, self._request, self._begun = request.steps, request, 0
        self._folder = tempfile.TemporaryDirectory(prefix="profkit-")
        self._running, self._step = ExitStack(), ExitStack()
        options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=int(request.with_stack))
        self._running.enter_context(tf.profiler.experimental.Profile(self._folder.name, options))
        self._running.enter_context(self._step)
        self.end_step()

    def end_step(self) -> None:
        if tf.config.get_visible_devices("GPU"):
            tf.test.experimental.sync_devices()
        self._step.close()
        if self._begun < self.steps:
            self._step.enter_context(self.new_range("train", step_num=self._begun, _r=1))
        self._begun += 1

    def stop(self) -> None:
        self._running.close()

    def save(self) -> Traced:
        xspace = Path(self._request.path).parent / XSPACE_FILE
        xspace.parent.mkdir(parents=True, exist_ok=True)
        with self._folder as folder:
            shutil.copy(next(Path(folder).rglob("*.xplane.pb")), xspace)
        return Traced(XSPACE_FILE, self._request.timed_step_ms)
