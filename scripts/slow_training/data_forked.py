"""Two forked workers decode a large JPEG in full, to use a thumbnail of it."""

import io

import meter
import torch
import torch.nn.functional as F
from parts import convnet, photo, to_tensor
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):
    def __init__(self):
        self.file = photo(768, "JPEG")

    def __len__(self):
        return 8 * meter.STEPS

    def __getitem__(self, index):
        image = Image.open(io.BytesIO(self.file))
        if meter.CURED:
            image.draft("RGB", (96, 96))
        with meter.timed():
            image = image.convert("RGB")  # costly
        image = image.resize((32, 32), Image.Resampling.NEAREST)
        return to_tensor(image), index % 10


def main():
    model, loader = convnet(), DataLoader(Photos(), batch_size=8, num_workers=2, multiprocessing_context="fork")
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
