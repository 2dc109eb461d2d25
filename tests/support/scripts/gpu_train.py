"""A script for a real card, whose loader takes a known time on the host and whose step takes one on the card."""

import argparse
import time
from pathlib import Path

import torch
from profiler_kit_models.known import occupy
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--load-ms", type=float, default=0)
parser.add_argument("--card-ms", type=float, default=50)
parser.add_argument("--steps", type=int, default=10_000)
parser.add_argument("--fill", type=float, default=0, help="the share of the card that it holds")
parser.add_argument("--pace", help="a file for the mean time of its last 20 steps, in ms")
args = parser.parse_args()


def collate(samples):
    time.sleep(args.load_ms / 1000)
    return torch.stack(samples)


device = torch.device("cuda")
torch.manual_seed(0)
model = nn.Linear(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
loader = torch.utils.data.DataLoader(list(torch.randn(2 * args.steps, 4)), 2, collate_fn=collate)
occupy(1, device)
held = torch.empty(int(args.fill * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device=device)
for step, batch in enumerate(loader):
    if args.pace and step == args.steps - 20:
        torch.cuda.synchronize()
        started = time.monotonic()
    loss = model(batch.pin_memory().to(device, non_blocking=True)).square().mean()
    occupy(args.card_ms, device)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
torch.cuda.synchronize()
if args.pace:
    Path(args.pace).write_text(str(1000 * (time.monotonic() - started) / 20))
