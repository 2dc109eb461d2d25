"""The model scores its samples one at a time, in a Python loop."""

import meter
import torch
import torch.nn.functional as F
from parts import mlp
from torch import nn


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = mlp(128, 768, 768, 64), mlp(64, 64, 10)

    def forward(self, inputs):
        features = self.encoder(inputs)
        if meter.CURED:
            return self.head(features)
        with meter.timed():
            scores = torch.stack([self.head(row) for row in features])  # costly
        meter.time_backward(scores, features)
        return scores


def main():
    model, inputs, labels = Scorer(), torch.randn(256, 128), torch.arange(256) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
