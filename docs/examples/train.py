"""An ordinary training script, with a loader that does too much for each image."""

import argparse

import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader
from torchvision import datasets, models, transforms

parser = argparse.ArgumentParser()
parser.add_argument("--epochs", type=int, default=1)
parser.add_argument("--batch-size", type=int, default=8)
options = parser.parse_args()

augment = transforms.Compose([transforms.ColorJitter(hue=0.1), transforms.Resize(64), transforms.ToTensor()])
images = datasets.FakeData(128, (3, 512, 512), transform=augment)
loader = DataLoader(images, batch_size=options.batch_size, shuffle=True)
model = models.resnet18(num_classes=10)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(options.epochs):
    for batch, labels in loader:
        loss = F.cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
