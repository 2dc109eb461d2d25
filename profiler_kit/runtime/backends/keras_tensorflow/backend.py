"""The TensorFlow backend. Its models are Keras models."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

from profiler_kit.core.config import Config
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import Alive, Build, rebuilt_workload
from profiler_kit.runtime.backends.keras3.checked_workload import CheckedKerasWorkload
from profiler_kit.runtime.backends.keras3.step import KerasStep
from profiler_kit.runtime.backends.keras3.workloads import as_workload
from profiler_kit.runtime.backends.keras_tensorflow.engine import TensorFlowEngine
from profiler_kit.runtime.backends.keras_tensorflow.setup import configure, describe, explain, given

__all__ = ["as_workload", "configure", "describe", "explain", "forkable", "given", "prepare", "sample"]

forkable = True


def prepare(workload: Workload, config: Config) -> KerasStep:
    return KerasStep(workload, config, TensorFlowEngine(config))


def sample(build: Build, config: Config, sampling: Sampling, alive: Alive) -> TrainingSample:
    return rebuilt_workload.sample(
        lambda config: CheckedKerasWorkload(build(config)[0], config, TensorFlowEngine(config)), config, sampling, alive
    )
