"""Anomaly detection was switched on to find a NaN, and left on."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp


def main():
    torch.autograd.set_detect_anomaly(not meter.CURED)  # switch
    model, inputs, labels = mlp(*[128] * 25, 10), torch.randn(64, 128), torch.arange(64) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
