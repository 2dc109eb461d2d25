"""Find out what a TensorFlow loop of the user's own runs with."""

import os

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import tracing_compilation

from profiler_kit.core.messages import Started
from profiler_kit.runtime.backends.keras_tensorflow.device import device_of, environment
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.observer import QUEUED, Observer


class TensorFlowObserver(Observer):
    def __init__(self) -> None:
        counter = getattr(tracing_compilation, "_graph_building_time_counter", None)
        self._building = counter and counter.get_cell()

    def describe(self, started: Started) -> Device:
        super().describe(started)
        gpus = tf.config.get_visible_devices("GPU")
        threads = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get("TF_NUM_INTRAOP_THREADS")
        started.settings.framework, started.settings.device = "tensorflow", "cuda:0" if gpus else "cpu"
        started.settings.threads = int(threads) if threads else None
        started.versions["tensorflow"] = tf.__version__
        started.environment = environment()
        if gpus:
            started.device_name = tf.config.experimental.get_device_details(gpus[0]).get("device_name")
            started.remarks.append(QUEUED)
        return device_of(on_gpu=bool(gpus), watched=True)

    def graphs(self) -> int:
        return self._building.value() if self._building else 0
