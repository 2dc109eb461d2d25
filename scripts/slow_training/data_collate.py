"""The collate function builds its batch through Python lists, in a worker."""

import meter
import numpy as np
import torch
import torch.nn.functional as F
from parts import mlp
from torch.utils.data import DataLoader, Dataset


class Features(Dataset):
    def __init__(self):
        self.rows = np.random.default_rng(0).normal(size=(128, 32, 128)).astype("float32")

    def __len__(self):
        return 32 * meter.STEPS

    def __getitem__(self, index):
        return self.rows[index % 128], index % 10


def collate(samples):
    rows, labels = zip(*samples, strict=True)
    if meter.CURED:
        inputs = torch.from_numpy(np.stack(rows))
    else:
        with meter.timed():
            inputs = torch.tensor([row.tolist() for row in rows])  # costly
    return inputs.mean(1), torch.tensor(labels)


def main():
    model = mlp(128, 1024, 512, 10)
    loader = DataLoader(Features(), batch_size=32, num_workers=1, collate_fn=collate)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for inputs, labels in loader:
        meter.fetched()
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
