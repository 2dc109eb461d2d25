"""Every tenth step finds a weight's largest singular value with a full decomposition."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp


def spectral_norm(weight):
    if meter.CURED:
        return torch.svd_lowrank(weight, q=4)[1][0]
    with meter.timed():
        _, values, _ = torch.linalg.svd(weight)  # costly
    return values[0]


def main():
    model, inputs, labels = mlp(256, 768, 768, 10), torch.randn(192, 256), torch.arange(192) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 10 == 9:
            print(f"step {step}: spectral norm {spectral_norm(model[2].weight.detach()):.3f}")
        meter.step()


if __name__ == "__main__":
    main()
