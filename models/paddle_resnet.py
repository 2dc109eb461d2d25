"""ResNet-50 in Paddle, whose own takes neither NHWC nor other than three channels."""

from typing import Any

import paddle
from paddle import nn
from paddle.nn import functional as F

from profiler_kit import ProfkitError, Workload


def conv(inputs: int, outputs: int, size: int, stride: int, layout: str) -> Any:
    return nn.Sequential(
        nn.Conv2D(inputs, outputs, size, stride, padding=size // 2, bias_attr=False, data_format=layout),
        nn.BatchNorm2D(outputs, data_format=layout),
    )


class Bottleneck(nn.Layer):
    def __init__(self, inputs: int, width: int, stride: int, layout: str) -> None:
        super().__init__()
        self.narrow = conv(inputs, width, 1, 1, layout)
        self.spatial = conv(width, width, 3, stride, layout)
        self.widen = conv(width, 4 * width, 1, 1, layout)
        self.shortcut = nn.Identity() if inputs == 4 * width else conv(inputs, 4 * width, 1, stride, layout)

    def forward(self, x: Any) -> Any:
        return F.relu(self.shortcut(x) + self.widen(F.relu(self.spatial(F.relu(self.narrow(x))))))


class ResNet50(nn.Layer):
    def __init__(self, channels: int, classes: int, width: int, layout: str) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            conv(channels, width, 7, 2, layout), nn.ReLU(), nn.MaxPool2D(3, 2, padding=1, data_format=layout)
        )
        stages, inputs = [], width
        for stage, depth in enumerate((3, 4, 6, 3)):
            size, stride = width * 2**stage, 2 if stage else 1
            rest = [Bottleneck(4 * size, size, 1, layout) for _ in range(depth - 1)]
            stages.append(nn.Sequential(Bottleneck(inputs, size, stride, layout), *rest))
            inputs = 4 * size
        self.stages = nn.Sequential(*stages)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2D(1, data_format=layout), nn.Flatten(), nn.Linear(inputs, classes))

    def forward(self, x: Any) -> Any:
        return self.head(self.stages(self.stem(x)))


def build(
    batch_size: int,
    memory_format: str,
    input_shape: tuple[int, ...] = (3, 224, 224),
    input_channels: int | None = None,
    num_classes: int = 1000,
    width: int = 64,
) -> Workload:
    """`input_channels` replaces the first size of `input_shape`."""
    if len(input_shape) != 3:
        raise ProfkitError("ResNet-50 takes images.", "Give --input-shape as channels, height and width.")
    channels, last = input_channels or input_shape[0], memory_format == "channels_last"
    images = paddle.randn([batch_size, channels, *input_shape[1:]])
    labels = F.softmax(paddle.randn([batch_size, num_classes]))
    return Workload(
        model=ResNet50(channels, num_classes, width, "NHWC" if last else "NCHW"),
        batch=(images.transpose([0, 2, 3, 1]).contiguous() if last else images, labels),
        loss=lambda model, batch: F.cross_entropy(model(batch[0]), batch[1], soft_label=True),
        predict=lambda model, batch: model(batch[0]),
        optimizer=lambda parameters: paddle.optimizer.Adam(parameters=parameters),
    )
