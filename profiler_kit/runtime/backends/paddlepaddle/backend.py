"""The PaddlePaddle backend."""

import paddle

from profiler_kit.runtime.backends.paddlepaddle.knobs import validate
from profiler_kit.runtime.backends.paddlepaddle.setup import configure, describe, explain
from profiler_kit.runtime.backends.paddlepaddle.step import PaddleStep as prepare
from profiler_kit.runtime.backends.paddlepaddle.subject import check_numerics
from profiler_kit.runtime.backends.paddlepaddle.workloads import as_workload

__all__ = ["as_workload", "check_numerics", "configure", "describe", "explain", "forkable", "prepare", "validate"]

# A GPU build starts CUDA as it is imported.
forkable = not paddle.is_compiled_with_cuda()
