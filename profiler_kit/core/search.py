"""What `tune` stores of its search. It is all that the search needs to go on after an interruption."""

from typing import Any, Literal

from msgspec import Struct

from profiler_kit.core.axes import AXES
from profiler_kit.core.config import Config, label_of
from profiler_kit.core.measurement import Numerics

Outcome = Literal[
    "kept", "slower", "no_gain", "numerics_differ", "numerics_unchecked", "unsupported", "failed", "out_of_time"
]

Changes = dict[str, Any]
"""The settings in which a config differs from the baseline, by flat name."""


class Tried(Struct, kw_only=True):
    """One config of the search."""

    config: Config
    outcome: Outcome = "out_of_time"
    """`slower` and `no_gain` are against the leader, so such a config may well beat the baseline."""

    speedup: float | None = None
    """Over the baseline. Only the winner's is from fresh rounds, and the others are the search's rough figures."""

    over_leader: float | None = None
    """The search's speed-up over the leader, which `slower` and `no_gain` follow from."""

    changes: Changes = {}
    message: str | None = None
    numerics: Numerics | None = None
    blamed: Changes | None = None
    """Set once it is ruled out. No config that has all of these settings is tried after that."""

    rounds: dict[int, float] = {}
    """In each round that it took part in, its log speed-up over that round's leader."""

    step_ms: dict[int, float] = {}
    """Its own step in each of those rounds."""

    starting_s: float = 0.0
    timed_s: float = 0.0
    """What its next trial should take before the timed steps, and in them."""

    turns_s: float = 0.0
    """What its turns took in its latest round within the running trial."""

    only_switched: bool = False
    """Whether no fresh trial has yet shown that its settings take effect."""

    waiting: float = 0.0
    """The share of its step that waits for data."""

    compile_s: float | None = None
    """In its first trial."""

    recipe: list[str] = []


class Setting(Struct, kw_only=True):
    """One value of one axis that the search may try."""

    name: str
    value: Any
    expected: float
    """The log speed-up that the baseline's timings suggest. It only decides what is tried first."""

    is_switched: bool = False
    """Whether a running trial can be switched to it and back."""

    outcome: Outcome = "out_of_time"
    speedup: float | None = None
    """With it over without it, as the search saw that. For a kept setting, this is what it is worth."""

    message: str | None = None

    needs_16_bits: bool = False
    """Whether it takes effect only together with such a precision, which the baseline lacks."""

    with_threads: int | None = None
    """Of workers beside a model that uses every core: so many threads leave them cores of their own."""


class Starts(Struct, frozen=True):
    """How a script's start-ups overlap."""

    together: int = 1
    start_s: float = 0.0
    cpu_s: float = 0.0
    cores: int = 1


class Tuning(Struct, kw_only=True):
    time_s: float
    spent_s: float = 0.0
    reserved_s: float = 0.0
    """For what follows the measuring: reading the traces, the report and MLflow."""

    why_raised: str | None = None
    """Says why `time_s` is more than was given."""

    ran_over: bool = False
    import_s: float = 0.0
    """What it takes to import the framework, as the first trial under each allocator must."""

    starts: Starts = Starts()
    running: Changes | None = None
    """What the trial that is switched was started with, while there is one."""

    switching_s: float = 0.0
    """How long its rounds have taken."""

    exact: bool = False
    numerics: bool = True
    tolerance: float = 0.02
    given: dict[str, list[Any]] = {}
    """For each axis that the user gave, the values to try besides the baseline's. Without any, it is held."""

    settings: list[Setting] = []
    baseline: Tried | None = None
    leader: Changes = {}
    finalist: Changes | None = None
    """A leader that the fresh rounds did not bear out."""

    stage: Literal["race", "confirm", "done"] = "race"


_BESIDE_THE_MODEL = (
    "allocator",
    "workers",
    "persistent_workers",
    "optimizer",
    "gc_collect",
    "empty_cache",
    "gc_freeze",
    "prefetch_factor",
    "opencv_threads",
    "pin_memory",
)


def lacks_precision(changes: Changes, settings: list[Setting]) -> bool:
    """Whether one of the changes needs 16 bits, and none gives them."""
    needs_them = any(each.needs_16_bits and changes.get(each.name) == each.value for each in settings)
    return needs_them and not str(changes.get("precision")).startswith(("bf16", "fp16"))


def is_checked(name: str, value: Any) -> bool:
    """Whether the numerical check covers this setting: all but threads, the allocator, and changes on purpose."""
    if name == "optimizer":
        return str(value).endswith("fused")
    if name in AXES:
        return name.endswith("workers") or (AXES[name].reference is not None and not AXES[name].changes_training)
    return name.startswith(("set.", "env."))


def needs_check(each: Tried, tuning: Tuning) -> bool:
    return tuning.numerics and each.numerics is None and any(is_checked(*x) for x in each.changes.items())


def changes_training(name: str, value: Any) -> bool:
    """Whether this setting is meant to train something else, as the batch size is."""
    return name.startswith("arg.") or (name in AXES and AXES[name].changes_training and value != "fused")


def differing(changes: Changes, others: Changes) -> Changes:
    """Those of the changes that the others lack."""
    return {name: value for name, value in changes.items() if name not in others or others[name] != value}


def unswitched(changes: Changes, tuning: Tuning) -> Changes:
    """Configs that agree in this can take turns in one trial. Any change may make a compiler start again."""
    switched = [(each.name, each.value) for each in tuning.settings if each.is_switched and "compile" not in changes]
    return {name: value for name, value in changes.items() if (name, value) not in switched}


def training(changes: Changes) -> Changes:
    """Configs that agree in this share their numerical check."""
    return {name: value for name, value in changes.items() if name not in ("allocator", "threads")}


def computation(changes: Changes) -> Changes:
    """Configs that agree in this share their compiled code."""
    return {name: value for name, value in changes.items() if name not in _BESIDE_THE_MODEL}


def label(changes: Changes) -> str:
    return " ".join(label_of(name, value) for name, value in changes.items()) or "the baseline"
