"""The moving average of the weights is made of new tensors, one weight at a time."""

import copy

import meter
import torch
import torch.nn.functional as F
from parts import mlp


@torch.no_grad()
def update_average(average, model, decay=0.999):
    if meter.CURED:
        torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 1 - decay)
        return
    for kept, weight in zip(average.parameters(), model.parameters(), strict=True):
        with meter.timed():
            kept.copy_(decay * kept.double() + (1 - decay) * weight.double())  # costly


def main():
    model, inputs, labels = mlp(*[512] * 10, 10), torch.randn(32, 512), torch.arange(32) % 10
    average = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        update_average(average, model)
        meter.step()


if __name__ == "__main__":
    main()
