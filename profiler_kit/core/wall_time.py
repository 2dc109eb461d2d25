"""Where the wall clock of a watched run went, and how long its training takes."""

from msgspec import Struct

STEPS, CHECKPOINTS, PROFILING = "steps", "checkpoints", "profiling"
"""Fields of `WallTime`, as `validation` and `other` are."""

COLLECTIONS, EXPLICIT_COLLECTIONS, COMPILING = "garbage collection", "gc.collect()", "steps that compiled"
"""The names of rare costs."""


class WallTime(Struct, frozen=True, kw_only=True):
    """In seconds. The parts add up to the total."""

    total: float
    startup: float
    """Until the first step begins."""

    steps: float
    """All of them, the first and the warm-up too, less the checkpoints that were saved in them."""

    validation: float
    checkpoints: float
    profiling: float
    """profkit's own work between the steps, and what it added to those that it inspected or traced."""

    other: float
    """The rest, such as all that follows the last step."""


class RareCost(Struct, frozen=True):
    """Something that only some steps pay for, since the first. Its time is also in a part of `WallTime`."""

    name: str
    count: int
    seconds: float
    share: float | None = None
    """Of the whole run, from 0 to 1."""


class Length(Struct, frozen=True, kw_only=True):
    """How many steps a training is set to take."""

    steps: int
    source: str
    """The trainer, the option, or the file and line of the loop that says so."""

    at_most: bool = False
    """Whether something may end it sooner, such as a `break` or early stopping."""

    epoch_steps: int | None = None
    """Where a trainer's epoch need not be one pass through its loader."""


class Forecast(Struct, frozen=True, kw_only=True):
    """The time of an epoch and of the whole training, at the pace so far, with validation and checkpoints."""

    epoch_steps: int | None = None
    epoch_s: float | None = None
    training_s: float | None = None
    """Without profkit. Where the script ran to its end it is measured, and `length` is None."""

    length: Length | None = None
    not_seen: list[str] = []
    """Of `validation` and `checkpoints`, those that have not come since the first steps, and are in neither time."""


class Spent(Struct, kw_only=True):
    """A watched process's time so far. Moments are in seconds of `perf_counter`, which a machine's processes share."""

    startup_ended_at: float
    """When the first step began, less the time before it that is in `seconds`."""

    seconds: dict[str, float]
    steps: int
    at: float
    under_way: str | None = None
    """The part that the process is in. None once its loop has ended."""

    inspected_steps: int = 0
    inspected_s: float = 0.0
    """The steps that profkit has slowed, by inspecting or tracing them."""

    early_s: dict[str, float] = {}
    """`seconds` after the second step. A validation or a checkpoint until then says nothing of how often they come."""

    rare_costs: list[RareCost] = []
    length: Length | None = None
