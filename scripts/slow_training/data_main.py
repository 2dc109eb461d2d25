"""The dataset parses its whole index for each sample, in the main process."""

import json

import meter
import torch
import torch.nn.functional as F
from parts import convnet
from torch.utils.data import DataLoader, Dataset

INDEX = json.dumps([{"file": f"{number:06}.jpg", "label": number % 10} for number in range(2000)])


class Labelled(Dataset):
    def __init__(self):
        self.images = torch.randn(64, 3, 32, 32)
        self.entries = json.loads(INDEX) if meter.CURED else None

    def __len__(self):
        return 32 * meter.STEPS

    def label_of(self, index):
        with meter.timed():
            entries = self.entries or json.loads(INDEX)  # costly
        return entries[index % len(entries)]["label"]

    def __getitem__(self, index):
        return self.images[index % 64], self.label_of(index)


def main():
    model, loader = convnet(), DataLoader(Labelled(), batch_size=32, shuffle=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, labels in loader:
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
