"""A transform from another module filters the whole image, of which the next keeps a small crop."""

import io

import meter
import torch
import torch.nn.functional as F
from augment import Denoise, RandomCrop
from parts import convnet, photo, to_tensor
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Crops(Dataset):
    def __init__(self, transforms):
        self.image, self.transforms = Image.open(io.BytesIO(photo(128, "PNG"))).convert("RGB"), transforms

    def __len__(self):
        return 16 * meter.STEPS

    def __getitem__(self, index):
        image = self.image
        for transform in self.transforms:
            image = transform(image)
        return image, index % 10


def main():
    transforms = [RandomCrop(32), Denoise()] if meter.CURED else [Denoise(), RandomCrop(32)]
    model, loader = convnet(), DataLoader(Crops([*transforms, to_tensor]), batch_size=16, num_workers=2)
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
