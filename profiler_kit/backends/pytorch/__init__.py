"""The PyTorch backend."""

from profiler_kit.backends.pytorch.failures import explain
from profiler_kit.backends.pytorch.knobs import validate
from profiler_kit.backends.pytorch.machine import configure, describe
from profiler_kit.backends.pytorch.numerics import check_numerics
from profiler_kit.backends.pytorch.step import TorchStep as prepare
from profiler_kit.backends.pytorch.workloads import as_workload

__all__ = ["as_workload", "check_numerics", "configure", "describe", "explain", "forkable", "prepare", "validate"]

forkable = True
