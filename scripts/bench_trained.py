"""The script that `bench_scripts.py` measures. `--edit` makes by hand the changes that profkit makes from outside.

With `--bare` it times itself: for each number on stdin, it takes that many steps and prints their mean time.
"""

import argparse
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("model", choices=["convnet", "transformer", "wide", "waiting"])
parser.add_argument("--edit", default="")
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--batches", type=int, default=100_000, help="in an epoch")
parser.add_argument("--read-ms", type=float, default=0, help="that a batch sleeps, as for a network read")
parser.add_argument("--decode", type=int, default=0, help="rounds of work on the CPU for a batch")
parser.add_argument("--bare", action="store_true")
options = parser.parse_args()
torch.set_num_threads(1)


class Waiting(nn.Linear):
    """As on a GPU, the host has nothing to do while the model runs."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        time.sleep(0.02)
        return super().forward(x)


def convnet() -> nn.Module:
    layers = [nn.Conv2d(3, 32, 3, padding=1)]
    for _ in range(3):
        layers += [nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, padding=1), nn.MaxPool2d(3, 1, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))


def transformer() -> nn.Module:
    layer = nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.Linear(128 * 128, 10))


model, shape = {
    "convnet": lambda: (convnet(), (3, 32, 32)),
    "transformer": lambda: (transformer(), (128, 128)),
    "wide": lambda: (nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 10)), (2048,)),
    "waiting": lambda: (Waiting(10, 10), (10,)),
}[options.model]()


def collate(indexes: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    time.sleep(options.read_ms / 1000)
    for _ in range(options.decode):
        torch.rand(100_000).sort()
    return torch.randn(len(indexes), *shape), torch.tensor(indexes) % 10


if options.edit == "channels_last":
    model.to(memory_format=torch.channels_last)
if options.edit == "compile":
    model.compile()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=options.edit == "fused" or None)
samples = range(options.batches * options.batch_size)
loader = DataLoader(samples, options.batch_size, num_workers=options.workers, collate_fn=collate)

left = count = started = 0
while True:
    for inputs, labels in loader:
        if options.bare and not left:
            left = count = int(input())
            started = time.perf_counter()
        with torch.autocast("cpu", enabled=options.edit == "bf16"):
            loss = nn.functional.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        left -= 1
        if options.bare and not left:
            print(1000 * (time.perf_counter() - started) / count, flush=True)
