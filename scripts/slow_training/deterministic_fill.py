"""Deterministic mode fills each new tensor, here a buffer for the longest sequence that could come."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp
from torch import nn


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = mlp(64, 512, 256), nn.Linear(256, 10)

    def forward(self, inputs):
        states = self.encoder(inputs)
        cache = torch.empty(2048, *states.shape[1:])
        cache[: len(states)] = states.detach()
        return self.head(states[-1] + cache[: len(states)].mean(0))


def main():
    torch.use_deterministic_algorithms(True)  # switch
    if meter.CURED:
        torch.utils.deterministic.fill_uninitialized_memory = False
    model, inputs, labels = Memory(), torch.randn(32, 24, 64), torch.arange(24) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
