"""What a device can do at most. A card that is not in the table gets no figure: a sibling's may be far off."""

import re
from typing import Literal, NamedTuple

from msgspec import Struct, structs


class Peak(Struct, frozen=True, kw_only=True):
    flops_per_s: float
    bytes_per_s: float
    source: Literal["datasheet", "measured", "given"]
    device: str | None = None
    precision: str | None = None
    """The arithmetic that `flops_per_s` is for."""

    threads: int | None = None
    """Of a CPU."""

    parts: dict[str, float] = {}
    """Where a step computes in several precisions, the FLOP/s of each. `flops_per_s` weighs them by their FLOPs."""

    def fastest(self) -> "Peak":
        """The peak of the fastest precision alone, which no single operator can beat."""
        if not self.parts:
            return self
        precision = max(self.parts, key=self.parts.__getitem__)
        return structs.replace(self, flops_per_s=self.parts[precision], precision=precision, parts={})


class Rates(Struct, frozen=True):
    """The best that a device was seen to do, in one precision."""

    product_flops_per_s: float
    convolution_flops_per_s: float
    bytes_per_s: float


class Datasheet(NamedTuple):
    """A card's peaks in GB/s and in TFLOP/s without sparsity, which datasheets often print and which doubles them."""

    bf16: float | None
    fp16: float
    tf32: float | None
    fp32: float
    bandwidth: float


_CARDS = {
    "B200": Datasheet(2250, 2250, 1125, 80, 8000),
    "H200": Datasheet(989.4, 989.4, 494.7, 67, 4800),
    "H100 80GB HBM3": Datasheet(989.4, 989.4, 494.7, 66.9, 3350),
    "H100 PCIe": Datasheet(756, 756, 378, 51.2, 2039),
    "A100-SXM4-80GB": Datasheet(312, 312, 156, 19.5, 2039),
    "A100 80GB PCIe": Datasheet(312, 312, 156, 19.5, 1935),
    "A100-SXM4-40GB": Datasheet(312, 312, 156, 19.5, 1555),
    "A100-PCIE-40GB": Datasheet(312, 312, 156, 19.5, 1555),
    "L40S": Datasheet(362, 362, 183, 91.6, 864),
    "L4": Datasheet(121, 121, 60, 30.3, 300),
    "A10": Datasheet(125, 125, 62.5, 31.2, 600),
    "RTX 4090": Datasheet(165.2, 165.2, 82.6, 82.6, 1008),
    "RTX 3090": Datasheet(71, 71, 35.6, 35.6, 936),
    "V100-SXM2-16GB": Datasheet(None, 125, None, 15.7, 900),
    "V100-SXM2-32GB": Datasheet(None, 125, None, 15.7, 900),
    "T4": Datasheet(None, 65, None, 8.1, 320),
    "MI300X": Datasheet(1307.4, 1307.4, 653.7, 163.4, 5300),
}


def datasheet(device: str, precision: str) -> Peak | None:
    """A card's peak, by the driver's name for it. `precision` is bf16, fp16, tf32 or fp32."""
    card = _CARDS.get(re.sub(r"^((NVIDIA|Tesla|GeForce|AMD|Instinct) )+", "", device))
    if card is None or precision not in Datasheet._fields[:-1] or (tera := getattr(card, precision)) is None:
        return None
    return Peak(
        flops_per_s=tera * 1e12,
        bytes_per_s=card.bandwidth * 1e9,
        source="datasheet",
        device=device,
        precision=precision,
    )
