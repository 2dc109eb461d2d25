"""TensorFlow in the user's process: what the loop runs on, and its profiler."""

import os
import tempfile
from contextlib import ExitStack

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import tracing_compilation

from profiler_kit.core.messages import Began, Trace
from profiler_kit.runtime.drivers.runtime import QUEUED, PhaseRanges, Runtime, Tracer
from profiler_kit.traces.to_chrome import keep_xspace


class TensorFlowRuntime(Runtime):
    def __init__(self) -> None:
        super().__init__()
        counter = getattr(tracing_compilation, "_graph_building_time_counter", None)
        self._building = counter and counter.get_cell()

    def describe(self, began: Began) -> None:
        super().describe(began)
        gpus = tf.config.get_visible_devices("GPU")
        self.on_gpu = bool(gpus)
        threads = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
        began.settings |= {"framework": "tensorflow", "device": "cuda:0" if gpus else "cpu"}
        began.settings |= {"threads": int(threads)} if threads else {}
        began.environment["tensorflow"] = tf.__version__
        if gpus:
            began.device_name = tf.config.experimental.get_device_details(gpus[0]).get("device_name")
            began.remarks.append(QUEUED)

    def graphs(self) -> int:
        return self._building.value() if self._building else 0

    def peak_memory(self) -> tuple[int | None, int | None]:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"] if self.on_gpu else None, None

    def tracer(self, request: Trace) -> Tracer:
        return _Tracer(request)


class _Tracer:
    def __init__(self, request: Trace) -> None:
        self.steps, self._request, self._index = request.steps, request, 0
        self._folder = tempfile.TemporaryDirectory(prefix="profkit-")
        self._running, self._step = ExitStack(), ExitStack()
        self.enter = PhaseRanges(tf.profiler.experimental.Trace).enter

    def start(self) -> None:
        options = tf.profiler.experimental.ProfilerOptions(python_tracer_level=int(self._request.with_stack))
        self._running.enter_context(tf.profiler.experimental.Profile(self._folder.name, options))
        self.step()

    def step(self) -> None:
        tf.test.experimental.sync_devices()
        self._step.close()
        if self._index < self.steps:
            self._step.enter_context(tf.profiler.experimental.Trace("train", step_num=self._index, _r=1))
        self._index += 1

    def stop(self) -> None:
        self.enter("")
        self._step.close()
        self._running.close()

    def save(self) -> None:
        with self._folder as folder:
            keep_xspace(folder, self._request)
