"""The TensorFlow backend. Its models are Keras models."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

from profiler_kit.backends import Build, Mark, rebuilding
from profiler_kit.backends.keras3.step import KerasStep
from profiler_kit.backends.keras3.subject import KerasSubject
from profiler_kit.backends.keras3.workloads import as_workload
from profiler_kit.backends.keras_tensorflow.engine import Engine
from profiler_kit.backends.keras_tensorflow.machine import configure, describe, explain, validate
from profiler_kit.config import Config
from profiler_kit.records import Numerics
from profiler_kit.workload import Workload

__all__ = ["as_workload", "check_numerics", "configure", "describe", "explain", "forkable", "prepare", "validate"]

forkable = True


def prepare(workload: Workload, config: Config) -> KerasStep:
    return KerasStep(workload, config, Engine(config))


def check_numerics(build: Build, config: Config, alive: Mark) -> Numerics:
    return rebuilding.check(lambda config: KerasSubject(build(config), config, Engine(config)), config, alive)
