"""The models and the made-up data that several scripts use. None of it is slow."""

import io

import numpy as np
import torch
from PIL import Image
from torch import nn


def mlp(*widths: int) -> nn.Sequential:
    layers = [layer for index in range(len(widths) - 1) for layer in (nn.Linear(*widths[index : index + 2]), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def convnet(width: int = 16) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(width, 2 * width, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(2 * width, 10)),
    )


def photo(side: int, file_format: str) -> bytes:
    pixels = np.random.default_rng(0).integers(0, 256, (side // 8, side // 8, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC).save(file, file_format)
    return file.getvalue()


def to_tensor(image: Image.Image) -> torch.Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
