"""The TensorFlow backend. Its models are Keras models."""

import os

os.environ["KERAS_BACKEND"] = "tensorflow"

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import Alive, Build, rebuilding
from profiler_kit.runtime.backends.keras3.checked_workload import CheckedKerasWorkload
from profiler_kit.runtime.backends.keras3.step import KerasStep
from profiler_kit.runtime.backends.keras3.workloads import as_workload
from profiler_kit.runtime.backends.keras_tensorflow.engine import Engine
from profiler_kit.runtime.backends.keras_tensorflow.setup import configure, describe, explain, given
from profiler_kit.runtime.backends.numerics import Judge, judge

__all__ = ["as_workload", "check_numerics", "configure", "describe", "explain", "forkable", "given", "prepare"]

forkable = True


def prepare(workload: Workload, config: Config) -> KerasStep:
    return KerasStep(workload, config, Engine(config))


def check_numerics(build: Build, config: Config, alive: Alive, judge: Judge = judge) -> Numerics:
    return rebuilding.check(
        lambda config: CheckedKerasWorkload(build(config), config, Engine(config)), config, alive, judge
    )
