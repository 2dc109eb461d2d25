"""Measure what a device can do at most: the best of many large products, convolutions and additions."""

import os
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from profiler_kit.core.errors import Unsupported
from profiler_kit.core.messages import MeasurePeak, PeakMeasured
from profiler_kit.core.peaks import Rates
from profiler_kit.runtime.backends.pytorch.device import device_of
from profiler_kit.runtime.backends.pytorch.settings import switches

EACH_S, CALL_S = 0.8, 0.03
BUSY = 0.85
_DTYPES = {"fp64": torch.float64, "bf16": torch.bfloat16, "fp16": torch.float16}
_BEYOND_CACHES = 1 << 25

Call = tuple[Callable[[], object], int]
"""With the FLOPs or bytes of one."""


def measure_peak(request: MeasurePeak) -> PeakMeasured:
    device, dtype = torch.device(request.device), _DTYPES.get(request.precision, torch.float32)
    torch.set_num_threads(threads := request.threads or 1)
    narrow = request.precision == "tf32"
    switches.apply(
        {"matmul_precision": "high" if narrow else "highest", "cudnn.allow_tf32": narrow, "cudnn.benchmark": True}
    )
    wait = device_of(device).wait or (lambda: None)
    cores = min(threads, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else threads)

    def product(scale: int) -> Call:
        left = torch.randn(size := 128 * scale, size, device=device).to(dtype)
        right, out = left.clone(), torch.empty_like(left)
        return lambda: torch.mm(left, right.T, out=out), 2 * size**3

    def convolution(scale: int) -> Call:
        image, weight = (
            torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)
            for shape in ((scale, 256, 14, 14), (256, 256, 3, 3))
        )
        return lambda: F.conv2d(image, weight), 2 * scale * 12 * 12 * weight.numel()

    def addition(scale: int) -> Call:
        total, term = (torch.ones(scale * _BEYOND_CACHES, device=device) for _ in range(2))
        return lambda: total.add_(term), 3 * total.nbytes

    def timed(call: Callable[[], object]) -> tuple[float, float]:
        wait()
        started, used = time.perf_counter(), time.process_time()
        call()
        wait()
        return time.perf_counter() - started, time.process_time() - used

    def best(make: Callable[[int], Call], most: int, for_s: float = EACH_S) -> float:
        scale = 1
        while True:
            call, work = make(scale)
            if min(timed(call) for _ in range(2))[0] > CALL_S or scale >= most:
                break
            scale *= 2
        times, until = [timed(call)], time.perf_counter() + for_s
        while time.perf_counter() < until:
            times.append(timed(call))
        wall_s, cpu_s = min(times)
        if make is not addition and device.type == "cpu" and cpu_s < BUSY * wall_s * cores:
            raise Unsupported("other work kept the cores busy")
        return work / wall_s

    rates = Rates(best(product, 64), best(convolution, 1024, EACH_S / 2), best(addition, 2, EACH_S / 4))
    return PeakMeasured(rates, torch.cuda.get_device_name(device) if device.type == "cuda" else None)
