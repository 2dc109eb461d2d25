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
parser.add_argument("--sound", action="store_true", help="leave nothing to win")
args = parser.parse_args()


class Images(Dataset):
    def __len__(self):
        return 100_000

    def __getitem__(self, index):
        time.sleep(0 if args.sound else 0.005)
        return torch.full((3, 32, 32), index % 7 / 7), index % 10


def main():
    time.sleep(args.start_s)
    device, width = "cuda" if args.fill else "cpu", 128 if args.sound else 16
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    model = nn.Sequential(*layers, nn.Linear(width, 10)).to(device)
    size = int(args.fill * torch.cuda.mem_get_info()[1]) if args.fill else 0
    model.held = torch.empty(size, dtype=torch.uint8, device=device)
    optimizer = torch.optim.Adam(model.parameters())
    for images, labels in DataLoader(Images(), batch_size=8, num_workers=int(args.sound)):
        loss = F.cross_entropy(model(images.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not args.sound:
            gc.collect()


if __name__ == "__main__":
    main()
