"""A satellite crop model: the worked example of a structured batch with several inputs and losses."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from profiler_kit import Workload

CLASSES = 19
SIZE = 32
UPSCALE = 10


@dataclass
class Series:
    images: Tensor  # [B, T, C, 32, 32]
    days: Tensor  # [B, T], day of the year
    valid: Tensor  # [B, T], false for a cloudy or missing date


@dataclass
class Batch:
    optical: Series
    ascending: Series
    descending: Series
    classes: Tensor  # [B, 32, 32]
    instances: Tensor  # [B, 3, 32, 32]: closeness to a field's centre, and the offset to it
    rgb: Tensor  # [B, 3, 320, 320]
    rgb_valid: Tensor  # [B, 1, 320, 320]


def conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.GELU())


class SeriesEncoder(nn.Module):
    """Encodes each date, then pools over time with attention that ignores invalid dates."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.each_date = nn.Sequential(conv(channels, width), conv(width, width))
        self.season = nn.Linear(2, width)
        self.score = nn.Conv2d(width, 1, 1)

    def forward(self, series: Series) -> Tensor:
        angle = series.days.flatten() * (2 * math.pi / 365)
        season = torch.stack([angle.sin(), angle.cos()], dim=1).to(series.images.dtype)
        features = self.each_date(series.images.flatten(0, 1)) + self.season(season)[:, :, None, None]
        scores = self.score(features).unflatten(0, series.days.shape)
        weights = scores.masked_fill(~series.valid[:, :, None, None, None], -math.inf).softmax(dim=1)
        return (weights * features.unflatten(0, series.days.shape)).sum(dim=1)


class CropNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.optical = SeriesEncoder(10, width)
        self.ascending = SeriesEncoder(2, width)
        self.descending = SeriesEncoder(2, width)
        self.fuse = nn.Sequential(conv(3 * width, 2 * width), conv(2 * width, width))
        self.classes = nn.Conv2d(width, CLASSES, 1)
        self.instances = nn.Conv2d(width, 3, 1)
        self.rgb = nn.Sequential(
            nn.Conv2d(width, 8 * UPSCALE**2, 3, padding=1),
            nn.PixelShuffle(UPSCALE),
            nn.GELU(),
            nn.Conv2d(8, 3, 3, padding=1),
        )

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        views = [
            self.optical(batch.optical),
            self.ascending(batch.ascending),
            self.descending(batch.descending),
        ]
        fused = self.fuse(torch.cat(views, dim=1))
        return self.classes(fused), self.instances(fused), self.rgb(fused)


def loss(model: nn.Module, batch: Batch) -> Tensor:
    classes, instances, rgb = model(batch)
    # In float32, because a sum over 300,000 pixels overflows float16.
    rgb_error = ((rgb - batch.rgb).abs() * batch.rgb_valid).float().sum() / (3 * batch.rgb_valid.sum())
    return (
        F.cross_entropy(classes, batch.classes) + 0.5 * F.smooth_l1_loss(instances, batch.instances) + 0.25 * rgb_error
    )


def build(batch_size: int, width: int = 64) -> Workload:
    def series(dates: int, channels: int) -> Series:
        valid = torch.rand(batch_size, dates) > 0.2
        valid[:, 0] = True  # Attention needs one date to attend to.
        days = torch.randint(1, 366, (batch_size, dates)).sort().values
        return Series(torch.randn(batch_size, dates, channels, SIZE, SIZE), days, valid)

    large = SIZE * UPSCALE
    batch = Batch(
        optical=series(16, 10),
        ascending=series(4, 2),
        descending=series(4, 2),
        classes=torch.randint(CLASSES, (batch_size, SIZE, SIZE)),
        instances=torch.rand(batch_size, 3, SIZE, SIZE),
        rgb=torch.rand(batch_size, 3, large, large),
        rgb_valid=torch.rand(batch_size, 1, large, large) > 0.1,
    )
    return Workload(
        model=CropNet(width),
        batch=batch,
        loss=loss,
        predict=lambda model, batch: model(batch),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=3e-4, weight_decay=0.01),
        clip_grad_norm=1.0,
    )
