"""The workloads that the benchmarks measure."""

import mmap
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional as F

from profiler_kit import Workload


def convnet(batch_size: int, width: int = 32, size: int = 32, depth: int = 4) -> Workload:
    layers: list[nn.Module] = []
    for index in range(depth):
        layers += [nn.Conv2d(width if index else 3, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
    return Workload(
        model=nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)),
        batch=(torch.randn(batch_size, 3, size, size), torch.randint(10, (batch_size,))),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
    )


def repeated(batch_size: int, passes: int = 10) -> Workload:
    """The same forward and backward `passes` times over, so that 11 is a tenth more work than 10."""
    one = convnet(batch_size, width=32, size=32, depth=2)
    assert one.loss is not None
    return Workload(
        model=one.model,
        batch=one.batch,
        loss=lambda model, batch: sum(one.loss(model, batch) for _ in range(passes)) / passes,
    )


def faulting(batch_size: int, passes: int, pages: int = 0) -> Workload:
    """`repeated`, and each step writes to so many pages that are fresh from the kernel."""
    plain = repeated(batch_size, passes)
    assert plain.loss is not None

    def loss(model: nn.Module, batch: object) -> torch.Tensor:
        if pages:
            with mmap.mmap(-1, pages * mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as fresh:
                fresh[:: mmap.PAGESIZE] = bytes(pages)
        return plain.loss(model, batch)

    return Workload(model=plain.model, batch=plain.batch, loss=loss)


STEP_SIZES = {
    "1 ms": {"width": 4, "size": 8, "depth": 1},
    "5 ms": {"width": 16, "size": 16, "depth": 3},
    "20 ms": {"width": 32, "size": 32, "depth": 3},
    "100 ms": {"width": 64, "size": 44, "depth": 4},
    "1 s": {"width": 128, "size": 92, "depth": 5},
}
"""Arguments of `convnet`, by the rough length of its step on one core at batch 4."""


def plain_step(workload: Workload) -> Callable[[], None]:
    """The step as anyone would write it, with nothing of profkit's in it."""
    model, batch, loss = workload.model, workload.batch, workload.loss
    assert loss is not None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def numbered(batch_size: int, number: int) -> Workload:
    """As small as a workload gets. `number` only tells configs apart."""
    return Workload(model=nn.Linear(2, 2), batch=torch.ones(batch_size, 2))


def alike(batch_size: int, number: int) -> Workload:
    """`number` changes nothing, so no search can find a gain in it."""
    return convnet(batch_size)


def product(batch_size: int) -> Workload:
    return Workload(model=torch.nn.Linear(2048, 2048, bias=False), batch=torch.randn(batch_size, 2048))
