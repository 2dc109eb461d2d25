"""A spawned worker reads a whole compressed array for each of its rows."""

import io

import meter
import numpy as np
import torch
import torch.nn.functional as F
from parts import mlp
from torch.utils.data import DataLoader, Dataset


class Recordings(Dataset):
    def __init__(self):
        file = io.BytesIO()
        np.savez_compressed(file, signals=np.random.default_rng(0).normal(size=(256, 256)).astype("float32"))
        self.archive = file.getvalue()
        self.opened = None

    def __len__(self):
        return 16 * meter.STEPS

    def __getitem__(self, index):
        if self.opened is None:
            archive = np.load(io.BytesIO(self.archive))
            self.opened = dict(archive) if meter.CURED else archive
        with meter.timed():
            signal = self.opened["signals"][index % 256]  # costly
        signal = (signal - signal.mean()) / signal.std()
        return torch.from_numpy(signal), index % 10


def main():
    model = mlp(256, 1024, 1024, 10)
    loader = DataLoader(Recordings(), batch_size=16, num_workers=1, multiprocessing_context="spawn")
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
