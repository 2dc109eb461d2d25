"""The worker starts again in each short epoch, and each time builds its vocabulary anew."""

import math
from collections import Counter

import meter
import torch
import torch.nn.functional as F
from parts import mlp
from torch.utils.data import DataLoader, Dataset

CORPUS = " ".join(f"word{number * number % 5003}" for number in range(600_000))


class Sentences(Dataset):
    def __init__(self):
        self.counts = None

    def __len__(self):
        return 16 * 5

    def __getitem__(self, index):
        if self.counts is None:
            with meter.timed():
                self.counts = Counter(CORPUS.split())  # costly
        words = CORPUS[1000 * index : 1000 * (index + 1)].split()[:64]
        return torch.tensor([self.counts[word] for word in words]) / 240, index % 10


def main():
    model = mlp(64, 1024, 1024, 10)
    loader = DataLoader(Sentences(), batch_size=16, num_workers=1, persistent_workers=meter.CURED)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(math.ceil(meter.STEPS / len(loader))):
        for inputs, labels in loader:
            meter.fetched()
            loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            meter.step()


if __name__ == "__main__":
    main()
