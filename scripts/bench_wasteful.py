"""A script for `bench_tune_scripts.py`: slow to start, and with slow reads, a garbage collection and plain Adam."""

import argparse
import gc
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

parser = argparse.ArgumentParser()
parser.add_argument("--start-s", type=float, default=0)
parser.add_argument("--fill", type=float, default=0, help="the share of a GPU that it holds")
args = parser.parse_args()


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.full((3, 32, 32), index % 7 / 7), index % 10


def main():
    time.sleep(args.start_s)
    device = "cuda" if args.fill else "cpu"
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(16, 10)).to(device)
    size = int(args.fill * torch.cuda.mem_get_info()[1]) if args.fill else 0
    model.held = torch.empty(size, dtype=torch.uint8, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in DataLoader(Images(), batch_size=8):
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gc.collect()


if __name__ == "__main__":
    main()
