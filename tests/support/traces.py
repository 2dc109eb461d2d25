"""Traces written by hand, in Kineto's words. Times are microseconds."""

import itertools
import json
from pathlib import Path

from profiler_kit import analyze

_correlations = itertools.count(10**7)  # All as long, so that a file's size depends on no earlier test.


def host(name, start, length, cat="cpu_op", tid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": 9, "tid": tid, "ts": start, "dur": length, "args": args}


def mark(name, start, length, tid=1):
    return host(name, start, length, "user_annotation", tid)


def work(name, start, length, cat="kernel", stream=7, gpu=0, **args):
    return host(name, start, length, cat, stream, **args) | {"pid": gpu}


def launched(name, at, start, length, tid=1, **where):
    """A runtime call at `at`, and the device work that it starts."""
    correlation = next(_correlations)
    call = host("cudaLaunchKernel", at, 1, "cuda_runtime", tid, correlation=correlation)
    return [call, work(name, start, length, correlation=correlation, **where)]


def node(name, start, length, sequence, tid=2):
    numbers = {"Sequence number": sequence, "Fwd thread id": 1}
    return host(f"autograd::engine::evaluate_function: {name}", start, length, tid=tid, **numbers)


def recorded(name, start, length, sequence, tid=1):
    return host(name, start, length, tid=tid, **{"Sequence number": sequence, "Fwd thread id": 0})


def write(events, name="trace.json", **header):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(json.dumps({**header, "traceEvents": events}))
    return name


def explain(events, **header):
    return analyze(write(events, **header)).traces[0]


def gpu_step(conv_us=300):
    """One step: 100 of data, then a convolution, its backward on another thread, and an update."""
    return [
        mark("ProfilerStep#1", 0, 1000),
        mark("enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__", 0, 100),
        mark("module: (Net)", 100, 100),
        mark("module: body.0 (Conv2d)", 100, 90),
        recorded("aten::conv2d", 100, 80, 5),
        host("aten::cudnn_convolution", 110, 50, **{"Input Dims": [[8, 3, 32, 32], [], [4]]}),
        *launched("implicit_convolve_sgemm", 120, 130, conv_us),
        node("ConvolutionBackward0", 300, 200, 5),
        host("aten::convolution_backward", 310, 100, tid=2),
        *launched("dgrad_engine", 320, 500, 400, tid=2),
        mark("Optimizer.step#SGD.step", 800, 100),
        host("aten::add_", 810, 20),
        *launched("vectorized_elementwise_kernel", 815, 900, 50),
        work("ProfilerStep#1", 130, 820, cat="gpu_user_annotation"),
    ]
