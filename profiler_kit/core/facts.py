"""What a step showed, read back from the framework. A fact that was not seen is None.

A result stores these as the flat dict `applied`, whose keys are the fields' names. So a field is never renamed, and no
two of these structs share a field's name.
"""

from typing import Any

import msgspec
from msgspec import UNSET, Struct, UnsetType, field, structs

from profiler_kit.core.config import UNKNOWN


class Place(Struct, frozen=True, omit_defaults=True):
    """A call or an argument in the user's code. Columns count bytes from 0, as those of `co_positions` do."""

    file: str
    """Relative to the working folder, where it lies below it."""

    line: int
    column: int | None = None
    end_line: int | None = None
    end_column: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class Loader(Struct, kw_only=True, omit_defaults=True):
    """The training loader. The first four are as the user's code gave them, which may be 1 for True."""

    num_workers: int | bool | None = None
    prefetch_factor: int | bool | None = None
    pin_memory: bool | int | None = None
    persistent_workers: bool | int | None = None
    epoch_batches: int | None = None
    epoch_start_ms: float | None = None
    """From asking for an epoch's iterator to having its first batch."""

    loader_made_at: Place | None = None
    """Of a script's loader that has workers."""

    @property
    def read_ahead(self) -> int:
        """How many batches it may have ready after a pause. The steps that use them up show no wait."""
        return (self.num_workers or 0) * (2 if self.prefetch_factor is None else self.prefetch_factor)


class Compiler(Struct, kw_only=True, omit_defaults=True):
    """What the framework's compiler has done so far."""

    graphs: int | None = None
    graph_breaks: int | None = None
    first_graph_break: str | UnsetType | None = UNSET
    """None if there was no break, and unset for a compiler that has no such thing."""

    recompile_limit_hit: bool | None = None
    cuda_graphs_skipped: int | None = None
    compile_cache_hits: int | None = None
    compile_s: float | None = None
    """Of a script, by the compiler's own clock."""

    xla: bool | None = None
    xla_calls: int | None = None


class Operators(Struct, kw_only=True, omit_defaults=True):
    """The counts from one step that was followed operator by operator."""

    dtypes: dict[str, int] | None = None
    layouts: dict[str, int] | None = None
    """Both count the heavy operators, such as matrix products and convolutions, that ran in each."""

    attention_kernels: dict[str, int] | None = None
    """The forward calls of `scaled_dot_product_attention`, by the kernel's name in `--attention`."""

    flop_shares: dict[str, dict[str, float]] | None = None
    """By dtype and kind of operator."""

    cards: int | None = None
    """How many cards one process used, if several."""

    flops_per_token: float | None = None
    flops_per_sample: float | None = None
    own_checkpoints: bool | None = None
    """Whether a script recomputes activations by itself."""


class WithoutGradient(Struct):
    """The trainable parameters that got no gradient."""

    share: float
    names: list[str]
    """The first few."""

    count: int


class AnomalyDetection(Struct):
    place: Place | None
    stacks_ms: float
    """In one step: recording the stack of each node of the graph."""

    checks_ms: float
    checks: int
    """In one step: checking the gradients for NaN."""


class Attention(Struct):
    """One step's attention that is written out. Both times are for all its calls, and were measured apart."""

    place: Place | None
    calls: int
    written_ms: float
    kernel_ms: float
    library: str | None = None
    """The package whose code it is, unless it is the user's."""


class ParameterGroups(Struct):
    place: Place | None
    groups: int
    distinct: int
    extra_ms: float
    """What one update takes beyond an update of the distinct groups, measured apart."""


class ValidationPass(Struct):
    place: Place | None
    graph_bytes: int | None
    """What it kept for backward. None if it ran without gradients."""


class GpuWaits(Struct):
    """A line that waits for the GPU, and how often in one step."""

    place: Place
    count: int


class CopiesToGpu(Struct):
    """One step's copies from the host."""

    pinned: int = 0
    pageable_bytes: int = 0
    blocking: int = 0


class Mistakes(Struct, kw_only=True, omit_defaults=True):
    """What a torch script does that is known to waste time. The findings judge whether it matters."""

    anomaly_detection: AnomalyDetection | None = None
    fills_new_tensors: bool | None = None
    deterministic_at: Place | None = None
    """Whether deterministic mode fills them, and where it was switched on."""

    written_attention: Attention | None = None
    parameter_groups: ParameterGroups | None = None
    validation_pass: ValidationPass | None = None
    gpu_waits: list[GpuWaits] | None = None
    """The most frequent first."""

    copies_to_gpu: CopiesToGpu | None = None
    opencv_threads: int | None = None
    taken_out: dict[str, list[Place]] | None = None
    """For each setting that takes calls out of a script, where they are."""


class Facts(Struct, kw_only=True, omit_defaults=True):
    loader: Loader = field(default_factory=Loader)
    compiler: Compiler = field(default_factory=Compiler)
    operators: Operators = field(default_factory=Operators)
    mistakes: Mistakes = field(default_factory=Mistakes)
    threads: int | None = None
    optimizer: str | UnsetType | None = UNSET
    fused: bool | UnsetType | None = UNSET
    """Both are None for a step that has no optimizer, and unset where that is not known."""

    loss_scaling: bool | None = None
    accumulation: int | None = None
    """The batches in one update, if several."""

    sharded: bool | None = None
    checkpointed: list[str] | None = None
    without_gradient: WithoutGradient | None = None
    in_use: list[str] | None = None
    """Which of precision, layout, compiler and fused optimizer a script ran with."""

    no_effect: list[str] = []
    """The settings that a script did not take."""

    script_steps: int | None = None
    """After how many steps a script ended by itself."""

    switches: dict[str, Any] = {}
    """The framework's own settings, by its names for them. A stored key that no field has is kept here too."""

    def __or__(self, later: "Facts") -> "Facts":
        """A copy, updated with every fact that `later` has seen."""
        return from_applied(to_applied(self) | to_applied(later))

    @property
    def epoch_steps(self) -> int:
        """The updates in one epoch, or 0 where the loader has no length."""
        return -(-(self.loader.epoch_batches or 0) // (self.accumulation or 1))

    def epoch_start_ms_per_step(self, wait_ms: float = 0.0) -> float:
        """What starting an epoch's workers adds to each of its steps.

        Their first batches come together, which spares as many steps their usual `wait_ms`.
        """
        steps, workers, start_ms = self.epoch_steps, self.loader.num_workers, self.loader.epoch_start_ms or 0.0
        return max(0.0, start_ms - workers * wait_ms) / steps if steps and workers else 0.0


class SeenSettings(Struct, kw_only=True):
    """The fields of `Config` that the user's own loop chose for itself."""

    framework: str | None = None
    """None for a workload, whose settings the parent knows beforehand."""

    device: str = UNKNOWN
    precision: str = UNKNOWN
    memory_format: str = UNKNOWN
    compile: str = UNKNOWN
    batch_size: int | None = None
    threads: int | None = None
    inference: bool | None = None

    def __bool__(self) -> bool:
        return self.framework is not None

    def config_fields(self) -> dict[str, Any]:
        """The values that replace a config's. Unknown threads and inference are left out."""
        known = {name: value for name, value in structs.asdict(self).items() if value is not None}
        return known | {"batch_size": self.batch_size}


_GROUPS: dict[str, type[Struct]] = {
    "loader": Loader,
    "compiler": Compiler,
    "operators": Operators,
    "mistakes": Mistakes,
}
_GROUP_OF = dict.fromkeys((name for name in Facts.__struct_fields__ if name not in (*_GROUPS, "switches")), "") | {
    name: group for group, kind in _GROUPS.items() for name in kind.__struct_fields__
}


def to_applied(facts: Facts) -> dict[str, Any]:
    """The flat form, as it is stored and printed."""
    nested = msgspec.to_builtins(structs.replace(facts, switches={}))
    grouped = {name: value for group in _GROUPS for name, value in nested.pop(group, {}).items()}
    return {**grouped, **nested, **facts.switches}


def from_applied(applied: dict[str, Any]) -> Facts:
    """The facts of a stored result. Raises msgspec.ValidationError for a value of the wrong type."""
    nested: dict[str, Any] = {}
    for name, value in applied.items():
        group = _GROUP_OF.get(name, "switches")
        (nested.setdefault(group, {}) if group else nested)[name] = value
    return msgspec.convert(nested, Facts)
