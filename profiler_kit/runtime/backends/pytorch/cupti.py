"""Detach CUPTI after a trace. torch's profiler leaves it attached, where it slows every later launch."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.torch_version import TorchVersion

TEARDOWN = "TEARDOWN_CUPTI"
TEARDOWN_S = 0.5


def can_detach() -> bool:
    """Detaching has crashed before CUDA 12.6 (pytorch#146604), and can deadlock with a thread such as NCCL's."""
    is_recent = bool(torch.version.cuda) and TorchVersion(torch.version.cuda) >= "12.6"
    is_refused = os.environ.get(TEARDOWN, "1") != "1" or "DISABLE_CUPTI_LAZY_REINIT" in os.environ
    return is_recent and not is_refused and not (dist.is_available() and dist.is_initialized())


@contextmanager
def detaching(device: torch.device) -> Iterator[None]:
    """Around one trace. The variable is not left set: a script's own traces in quick succession would lose kernels."""
    was_set, os.environ[TEARDOWN] = TEARDOWN in os.environ, "1"
    try:
        yield
    finally:
        # A thread of the profiler's detaches within some later call of CUDA. So make calls, while no training does.
        until = time.monotonic() + TEARDOWN_S
        while time.monotonic() < until and not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).query()
            time.sleep(0.01)
        if not was_set and os.environ.get(TEARDOWN) == "1":
            del os.environ[TEARDOWN]
