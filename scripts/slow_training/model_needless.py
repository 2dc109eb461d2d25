"""The model computes logits for every position, and uses those of the last."""

import meter
import torch
import torch.nn.functional as F
from torch import nn


class NextItem(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.gru = nn.Embedding(4000, 96), nn.GRU(96, 96, batch_first=True)
        self.head = nn.Linear(96, 4000)

    def forward(self, items):
        states, _ = self.gru(self.embed(items))
        states = states[:, -1:] if meter.CURED else states.contiguous()
        with meter.timed():
            logits = self.head(states)[:, -1]  # costly
        meter.time_backward(logits, states)
        return logits


def main():
    model, inputs, labels = NextItem(), torch.randint(4000, (16, 32)), torch.randint(4000, (16,))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS):
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
