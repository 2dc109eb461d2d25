"""A training script that knows nothing of profkit. Under torchrun it is data-parallel."""

import argparse
import os
import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def collate(rows):
    time.sleep(0.005 + 0.04 * (rank == options.slow_rank))
    return torch.stack([row[0] for row in rows])


parser = argparse.ArgumentParser()
for name, default in {"--epochs": 3, "--slow-rank": -1, "--then": "", "--steps": 0, "--hub-token": ""}.items():
    parser.add_argument(name, type=type(default), default=default)
options, rank = parser.parse_args(), int(os.environ.get("RANK", "0"))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters())
batches = DataLoader(TensorDataset(torch.randn(40, 4)), batch_size=4, shuffle=True, collate_fn=collate)
try:
    for _ in range(options.epochs):
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
finally:
    seen = [__name__, sys.argv[1:], sys.path[:2], loss.item(), torch.rand(1).item()]
    sys.stdout.write(f"{seen}\n")
    sys.stdout.flush()
if rank == int(os.environ.get("WORLD_SIZE", "1")) - 1:
    if options.then == "raise":
        loss.backward()
    if options.then == "hang":
        time.sleep(600)
    if options.then == "die":
        os._exit(7)
if "RANK" in os.environ:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
