"""Tiny Paddle workloads. Only workers import this file."""

import time

import paddle
from paddle import nn
from paddle.nn import functional as F

from profiler_kit import Workload


def convnet(batch_size, memory_format, fault="none", forward_ms=0.0):
    layout = "NHWC" if memory_format == "channels_last" else "NCHW"
    model = nn.Sequential(
        nn.Conv2D(3, 8, 3, padding=1, data_format=layout), nn.BatchNorm2D(8, data_format=layout), nn.ReLU(),
        nn.AdaptiveAvgPool2D(1, data_format=layout), nn.Flatten(), nn.Linear(8, 10),
    )  # fmt: skip

    def loss(model, batch):
        time.sleep(forward_ms / 1000)
        if fault == "memory":
            paddle.ones([1 << 45])
        return F.cross_entropy(model(batch[0] * (fault != "wrong_in_nhwc" or layout == "NCHW")), batch[1])

    shape = [8, 8, 3] if layout == "NHWC" else [3, 8, 8]
    return Workload(
        model=model, batch=(paddle.randn([batch_size, *shape]), paddle.randint(0, 10, [batch_size])), loss=loss
    )


def bare():
    return nn.Linear(4, 2)
