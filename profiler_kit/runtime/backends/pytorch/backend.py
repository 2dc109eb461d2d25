"""The PyTorch backend."""

from profiler_kit.runtime.backends.pytorch import parallel
from profiler_kit.runtime.backends.pytorch.failures import explain
from profiler_kit.runtime.backends.pytorch.knobs import validate
from profiler_kit.runtime.backends.pytorch.numerics import check_numerics
from profiler_kit.runtime.backends.pytorch.setup import configure, describe
from profiler_kit.runtime.backends.pytorch.step import TorchStep as prepare
from profiler_kit.runtime.backends.pytorch.workloads import as_workload

__all__ = [
    "as_workload",
    "check_numerics",
    "configure",
    "describe",
    "explain",
    "forkable",
    "parallel",
    "prepare",
    "validate",
]

forkable = True
