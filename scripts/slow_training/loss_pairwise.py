"""The loss finds all pairwise distances by broadcasting."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp


def contrastive_loss(embeddings, labels):
    points = F.normalize(embeddings)
    if meter.CURED:
        distances = 2 - 2 * points @ points.T
    else:
        with meter.timed():
            distances = (points[:, None] - points[None]).pow(2).sum(-1)  # costly
        meter.time_backward(distances, points)
    alike = labels[:, None] == labels[None]
    return torch.where(alike, distances, F.relu(1 - distances)).mean()


def main():
    model, inputs, labels = mlp(256, 1024, 768, 96), torch.randn(160, 256), torch.arange(160) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = contrastive_loss(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
