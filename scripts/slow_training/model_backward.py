"""Indexing each time step is nearly free, but its backward fills a tensor of the whole sequence for each."""

import meter
import torch
import torch.nn.functional as F
from torch import nn


class Smoother(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.head = nn.Linear(32, 256), nn.Linear(256, 10)

    def forward(self, inputs):
        projected = self.project(inputs)
        with meter.timed():
            frames = projected.unbind(1) if meter.CURED else [projected[:, t] for t in range(inputs.shape[1])]  # costly
        meter.time_backward(frames[-1], projected)
        state = torch.zeros_like(frames[0])
        for frame in frames:
            state = torch.tanh(0.5 * state + frame)
        return self.head(state)


def main():
    model, inputs, labels = Smoother(), torch.randn(32, 80, 32), torch.arange(32) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
