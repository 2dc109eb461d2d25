"""U-Net for images and for volumes."""

import torch
from torch import nn

from profiler_kit import ProfkitError, Workload

from .supervised import classify

_LAYERS: dict[int, tuple[type[nn.Module], ...]] = {
    2: (nn.Conv2d, nn.BatchNorm2d, nn.MaxPool2d, nn.ConvTranspose2d),
    3: (nn.Conv3d, nn.BatchNorm3d, nn.MaxPool3d, nn.ConvTranspose3d),
}


class UNet(nn.Module):
    """Each level halves the size and doubles the channels; the way back up joins the skipped features."""

    def __init__(self, dimensions: int, channels: int, classes: int, width: int, levels: int) -> None:
        super().__init__()
        conv, norm, pool, up = _LAYERS[dimensions]

        def block(inputs: int, outputs: int) -> nn.Sequential:
            return nn.Sequential(
                conv(inputs, outputs, 3, padding=1, bias=False),
                norm(outputs),
                nn.ReLU(inplace=True),
                conv(outputs, outputs, 3, padding=1, bias=False),
                norm(outputs),
                nn.ReLU(inplace=True),
            )

        widths = [width * 2**level for level in range(levels)]
        self.encoder = nn.ModuleList(map(block, [channels, *widths], widths))
        self.pool = pool(2)
        self.bottom = block(widths[-1], 2 * widths[-1])
        self.up = nn.ModuleList(up(2 * size, size, 2, stride=2) for size in reversed(widths))
        self.decoder = nn.ModuleList(block(2 * size, size) for size in reversed(widths))
        self.head = conv(width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        skips = []
        for encode in self.encoder:
            skips.append(encode(x))
            x = self.pool(skips[-1])
        x = self.bottom(x)
        for up, decode in zip(self.up, self.decoder, strict=True):
            x = decode(torch.cat([skips.pop(), up(x)], dim=1))
        return self.head(x)


def build(
    batch_size: int,
    input_shape: tuple[int, ...] = (3, 128, 128),
    width: int = 64,
    levels: int = 4,
    num_classes: int = 2,
) -> Workload:
    return _segment(2, batch_size, input_shape, width, levels, num_classes)


def build_3d(
    batch_size: int,
    input_shape: tuple[int, ...] = (4, 64, 64, 64),
    width: int = 32,
    levels: int = 3,
    num_classes: int = 3,
) -> Workload:
    return _segment(3, batch_size, input_shape, width, levels, num_classes)


def _segment(
    dimensions: int, batch_size: int, shape: tuple[int, ...], width: int, levels: int, classes: int
) -> Workload:
    channels, *sizes = shape
    if len(sizes) != dimensions or any(size % 2**levels for size in sizes):
        raise ProfkitError(
            f"This U-Net cannot take the input shape {','.join(map(str, shape))}.",
            f"Give the channels, then {dimensions} sizes that are multiples of {2**levels}.",
        )
    model = UNet(dimensions, channels, classes, width, levels)
    return classify(model, torch.randn(batch_size, *shape), torch.randint(classes, (batch_size, *sizes)))
