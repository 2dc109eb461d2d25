"""Workloads whose answers are known, for `profkit doctor --verify`."""

import time
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from profiler_kit import Workload


def occupy(ms: float, device: torch.device) -> None:
    """Keep the device busy. On a GPU this returns at once, as any kernel's launch does."""
    if device.type == "cuda":
        torch.cuda._sleep(round(ms * _cycles_per_ms()))
        return
    until = time.monotonic() + ms / 1000
    while time.monotonic() < until:
        pass


@cache
def _cycles_per_ms() -> float:
    cycles, seconds = 200_000_000, []
    for _ in range(3):  # The GPU's clock has to come up, and the host may wake late.
        torch.cuda.synchronize()
        started = time.monotonic()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        seconds.append(time.monotonic() - started)
    return cycles / (1000 * min(seconds))


class Timed(nn.Module):
    """A model whose forward and backward keep the device busy for these times."""

    def __init__(self, forward_ms: float, backward_ms: float, megabytes: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.register_buffer("ballast", torch.ones(megabytes * 10**6, dtype=torch.uint8), persistent=False)
        self._forward_ms, self._backward_ms = forward_ms, backward_ms

    def forward(self, inputs: Tensor) -> Tensor:
        occupy(self._forward_ms, inputs.device)
        outputs = inputs * self.weight
        if outputs.requires_grad:
            outputs.register_hook(lambda gradient: occupy(self._backward_ms, gradient.device))
        return outputs


def phases(
    batch_size: int, ms: tuple[float, float, float] = (20, 30, 10), percent: int = 100, megabytes: int = 0
) -> Workload:
    """Forward, backward and the update take `percent` of these times."""
    forward_ms, backward_ms, update_ms = (each * percent / 100 for each in ms)

    def optimizer(parameters: Any) -> torch.optim.Optimizer:
        made = torch.optim.SGD(parameters, lr=1e-6)
        made.register_step_pre_hook(lambda *_: occupy(update_ms, parameters[0].device))
        return made

    return Workload(
        model=Timed(forward_ms, backward_ms, megabytes), batch=torch.ones(batch_size, 1), optimizer=optimizer
    )


def products(batch_size: int, width: int = 512, percent: int = 100, input_gradient: bool = True) -> Workload:
    """Ten square products, or `percent` of that many. With `input_gradient`, backward repeats each twice."""
    layers = [nn.Linear(width, width, bias=False) for _ in range(percent // 10)]
    for layer in layers:
        nn.init.normal_(layer.weight, std=width**-0.5)
    return Workload(
        model=nn.Sequential(*layers),
        batch=torch.randn(batch_size, width, requires_grad=input_gradient),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1e-6),
    )
