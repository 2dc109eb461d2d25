"""What the timed steps of a user's loop worked on, taken over all of them."""

from msgspec import Struct

from profiler_kit.core.facts import Place
from profiler_kit.core.memory import TensorMemory


class Padding(Struct, kw_only=True):
    """The padding among the tokens, in a sample of the batches."""

    share: float
    beyond_longest: float
    """The share of all tokens that lies beyond the longest sequence of its batch."""

    skipped: bool = False
    """Whether the model was seen to pack its sequences, and so computes nothing for the padding."""

    place: Place | None = None
    """Where the user's code gives the batch to the model."""


class Work(Struct, kw_only=True):
    """The means over the timed steps so far."""

    samples: float | None = None
    tokens: float | None = None
    flops: float | None = None
    flops_left_out: list[str] = []
    needs_counts: bool = False
    """Whether `flops` is missing because the steps differ from those that were counted."""

    padding: Padding | None = None
    trained_parameters: int | None = None
    largest_input_shapes: list[list[int]] | None = None
    """None if all steps were given the same shapes."""

    tensor_memory: TensorMemory | None = None
    """Of a later step that needed more than the warm-up's. It is sent once."""

    followed_shapes: list[list[int]] | None = None
    """The inputs of the step whose tensors were followed, if a timed step had much larger ones."""
