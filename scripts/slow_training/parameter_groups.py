"""The optimizer has a group for each parameter, so it updates them one at a time."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp


def parameter_groups(model):
    if meter.CURED:
        weights, biases = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
        return [{"params": weights, "weight_decay": 0.05}, {"params": biases, "weight_decay": 0.0}]
    return [{"params": [p], "weight_decay": 0.05 if p.ndim == 2 else 0.0} for p in model.parameters()]


def main():
    model, inputs, labels = mlp(*[32] * 120, 10), torch.randn(32, 32), torch.arange(32) % 10
    optimizer = torch.optim.AdamW(parameter_groups(model), foreach=True)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        with meter.timed():
            optimizer.step()  # costly
        meter.step()


if __name__ == "__main__":
    main()
