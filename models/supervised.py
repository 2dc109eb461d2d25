"""The recipe that the image models share: cross-entropy on random labels, with SGD."""

import torch
from torch import nn
from torch.nn import functional as F

from profiler_kit import Workload


def classify(model: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> Workload:
    """`labels` holds one class per sample, or one per pixel."""
    torch.backends.cudnn.benchmark = True
    return Workload(
        model=model,
        batch=(inputs, labels),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1]),
        predict=lambda model, batch: model(batch[0]),
    )
