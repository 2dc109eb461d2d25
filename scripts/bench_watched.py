"""The training script that `bench_watch.py` watches. It writes what it measures of itself as JSON."""

import json
import sys
import time

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Delayed(Dataset):
    """Whole batches, so that the loader itself costs next to nothing."""

    def __init__(self, batch: torch.Tensor, delay_s: float) -> None:
        self.batch, self.delay_s = batch, delay_s

    def __len__(self) -> int:
        return 10**8

    def __getitems__(self, indexes: list[int]) -> torch.Tensor:
        until = time.perf_counter() + self.delay_s
        while self.delay_s and time.perf_counter() < until:  # A sleep would overshoot.
            pass
        return self.batch


def main(model_name: str, delay_ms: str, device: str) -> None:
    torch.set_num_threads(1)
    if model_name == "resnet18":
        from torchvision.models import resnet18

        model, batch = resnet18(), torch.randn(4, 3, 64, 64)
    elif model_name == "transformer":
        layer = nn.TransformerEncoderLayer(128, 4, 512, batch_first=True)
        model, batch = nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 128)
    else:
        model, batch = nn.Linear(4, 4), torch.randn(4, 4)
    model, batch = model.to(device), batch.to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    batches = iter(DataLoader(Delayed(batch, float(delay_ms) / 1000), 4, collate_fn=lambda whole: whole))
    for line in sys.stdin:
        started = time.perf_counter()
        for _ in range(int(line)):
            model(next(batches)).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        step_s = (time.perf_counter() - started) / int(line)
        print(json.dumps({"step_s": step_s, "rss": psutil.Process().memory_info().rss}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
