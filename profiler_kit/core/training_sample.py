"""What a worker records of a short training, for the numerical check. The parent compares these."""

from typing import Literal

from msgspec import Struct

STEPS, EPOCH_STEPS = 24, 12
"""A sample has this many steps, and each epoch is cut short after that many."""

LATER_EPOCHS = 36
"""With persistent workers, a script then runs so many epochs of one step, to show what it changes in its datasets."""

SNAPSHOT_STEPS = (1, 2, 4, 8, 12, 16)
"""The state is recorded after these steps, and after the last."""

Kind = Literal["weights", "buffers", "copies", "attributes"]


class Sampling(Struct, frozen=True, kw_only=True):
    """How to take a sample."""

    rounded_to: int = 0
    """For the control: the bits of mantissa that each layer's inputs, outputs and gradients are rounded to."""

    rounds_weights: bool = False
    """Whether the control also rounds a workload's weights after each update, as bf16-true and fp16-true do."""

    trains_norms: bool = False
    """Whether a workload's BatchNorm stays in training mode in the first step. oneDNN's has no other backward."""

    reads_streams: bool = False
    """Whether to read each IterableDataset on past the cut, with the same random draws for every sample.

    Workers change the order of a stream, so its samples can only be compared as a set.
    """


class Batch(Struct, kw_only=True):
    checksum: int
    """Of the collated batch."""

    samples: list[tuple[int, ...]]
    """For each sample, a checksum of each of its fields."""


class SampledEpoch(Struct, kw_only=True):
    batches: list[Batch] = []
    ended: bool = False
    """Whether it was read to its real end."""


class SampledLoader(Struct, kw_only=True):
    """What one DataLoader gave."""

    dataset: str
    workers: int
    is_persistent: bool = False
    is_stream: bool = False
    dropped: int = 0
    """The most samples that `drop_last` may leave out of an epoch."""

    epochs: list[SampledEpoch] = []
    generators: list[tuple[str, int]] = []
    """For each worker and each random generator that it drew from: the name, and a checksum of its first state."""

    changed: str | None = None
    """An attribute of the dataset that the training changed while workers held copies of it."""

    read_elsewhere: str | None = None
    """Without workers: state that fetching changes, and the line outside the fetch that reads it."""

    shares_file: bool = False
    """Whether several workers moved the offset of one open file."""


class Values(Struct):
    """Evenly spread values of one tensor, as float32."""

    kind: Kind
    values: bytes
    epsilon: float
    """The relative resolution of its dtype."""

    gradient: bytes = b""
    """For each of those values, the largest size that its gradient has had."""


class TrainingSample(Struct, kw_only=True):
    bits: int
    """Of the mantissa that its settings compute with."""

    first_step: dict[str, list[bytes]]
    """Evenly spread values of the `outputs`, and in training of the `loss` and `gradients`, as float32."""

    ranks: int = 1
    """How many trained together. The sample is the first one's."""

    steps: int = 1
    states: dict[int, dict[str, Values]] = {}
    """After so many steps, each tensor by its name. Step 0 is before the first."""

    losses: list[float] = []
    """Of each backward pass."""

    loaders: list[SampledLoader] = []
    """In the order in which they were made."""

    draws_numbers: bool = False
    """Whether the model uses a random generator, even with dropout off."""

    doubts: list[str] = []
    """How its settings may do harm that these steps cannot show."""

    skipped_updates: int = 0
    files: list[str] = []
    """Of a script: its Python, the user's own modules, and the first file of each package that it imported."""

    raised: str | None = None
    """The exception that ended a script before the sample was complete."""
