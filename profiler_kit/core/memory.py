"""The tensors of one step, as measured or as predicted."""

from typing import Any

from msgspec import Struct

from profiler_kit.core.config import Config

PARAMETERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, OTHER = KINDS = (
    "parameters", "gradients", "optimizer", "activations", "other",
)  # fmt: skip


class ModuleMemory(Struct, frozen=True):
    name: str
    activations_bytes: int
    """With those of the modules inside it."""


class HeldTensor(Struct, kw_only=True):
    """Tensors of one kind, origin and shape that are alive at the peak."""

    name: str
    """The operator that made them, or a weight's own name."""

    module: str | None
    kind: str
    shape: list[int]
    dtype: str
    count: int
    bytes: int


class TensorMemory(Struct, kw_only=True):
    """The tensor memory of one rank. Without operator hooks, only weights, gradients and optimizer state are known."""

    peak_bytes: int | None = None
    peak_phase: str | None = None
    predicted: bool = False
    parameters_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int | None = None
    """What forward leaves alive for backward. Each of these four is at its largest, which need not be at the peak."""

    at_peak_bytes: dict[str, int] = {}
    """By kind. These add up to the peak."""

    modules: list[ModuleMemory] = []
    tensors: list[HeldTensor] = []
    series: list[tuple[int, int]] = []
    """The number of an operator within the step, and the bytes alive once it has run."""

    phases: list[tuple[str, int, int]] = []
    """Each phase's first operator, and the one after its last."""


class Alternative(Struct, frozen=True):
    """Other settings, under which a larger batch fits."""

    changes: dict[str, Any]
    largest_batch: int
    safe_batch: int


class Prediction(Struct, kw_only=True):
    config: Config
    label: str = ""
    status: str = "ok"
    message: str | None = None
    traceback: str | None = None
    tensor_memory: TensorMemory | None = None
    needed_bytes: int | None = None
    """The least memory that holds the peak and what must stay spare."""

    safe_bytes: int | None = None
    """What tensors may take of `--fit`, leaving that spare. This and the next three need that option."""

    fits: bool | None = None
    safe_batch: int | None = None
    """The largest batch within `safe_bytes`. Zero if not even one sample is."""

    largest_batch: int | None = None
    """The same with nothing spare."""

    ways: list[Alternative] = []
    notes: list[str] = []


class Predictions(Struct, kw_only=True):
    """What `memory` gives."""

    schema_version: int = 1
    fit_bytes: int | None = None
    results: list[Prediction]
    left_out: str = (
        "A prediction counts tensors. It leaves out a kernel's scratch space, the allocator's rounding and gaps, "
        "and the process itself, which on a GPU takes up to about 1 GB. So a tenth of the memory is kept spare, and "
        "at least what the process takes."
    )
