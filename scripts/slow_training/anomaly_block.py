"""Each step of a recurrent model runs in a block with anomaly detection."""

from contextlib import nullcontext

import meter
import torch
import torch.nn.functional as F
from torch import nn


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.head = nn.GRUCell(32, 128), nn.Linear(128, 10)

    def forward(self, inputs):
        state = None
        for frame in inputs.unbind(1):
            state = self.cell(frame, state)
        return self.head(state)


def train_step(model, optimizer, inputs, labels):
    optimizer.zero_grad()
    with nullcontext() if meter.CURED else torch.autograd.detect_anomaly():  # switch
        F.cross_entropy(model(inputs), labels).backward()
    optimizer.step()


def main():
    model, inputs, labels = Reader(), torch.randn(64, 10, 32), torch.arange(64) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        train_step(model, optimizer, inputs, labels)
        meter.step()


if __name__ == "__main__":
    main()
