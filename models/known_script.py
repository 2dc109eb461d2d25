"""A training script whose answers are known, for `profkit doctor --verify`."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .known import Timed, occupy

STEPS_BEFORE_CAPTURE = 3


def train(device: str, steps: int, load_ms: float, device_ms: float, graph_megabytes: int) -> None:
    model = Timed(device_ms, 0, 0).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)

    def step(batch: Tensor) -> None:
        optimizer.zero_grad()
        torch.empty(graph_megabytes * 10**6, dtype=torch.uint8, device=device)
        model(batch).sum().backward()
        optimizer.step()

    def collate(items: list[Tensor]) -> Tensor:
        occupy(load_ms, torch.device("cpu"))
        return torch.stack(items)

    if graph_megabytes:
        graph = _captured(step, batch := torch.ones(2, 1, device=device))
        for _ in range(steps):
            graph.replay()
        return
    samples: Any = list(torch.ones(2 * steps, 1))
    for batch in torch.utils.data.DataLoader(samples, 2, collate_fn=collate):
        step(batch.to(device))


def _captured(step: Callable[[Tensor], None], batch: Tensor) -> torch.cuda.CUDAGraph:
    torch.cuda.set_device(batch.device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        for _ in range(STEPS_BEFORE_CAPTURE):
            step(batch)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        step(batch)
    return graph


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--load-ms", type=float, default=0)
    parser.add_argument("--device-ms", type=float, default=0)
    parser.add_argument("--graph-megabytes", type=int, default=0, help="replay a CUDA graph that works in so many")
    parser.add_argument("--write", type=Path, help="a file to write first")
    options = vars(parser.parse_args())
    if file := options.pop("write"):
        file.write_text("written")
    train(**options)
