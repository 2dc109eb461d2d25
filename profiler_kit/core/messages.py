"""What our processes say to each other, on a private socket or pipe."""

import os
from typing import Any

from msgspec import Struct, field

from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.edits import Edits
from profiler_kit.core.facts import Facts, Loader, SeenSettings
from profiler_kit.core.lines import PhaseSpans
from profiler_kit.core.measurement import (
    Block,
    Code,
    Measurement,
    Memory,
    Observation,
    PhaseEstimate,
    Status,
    WarmUp,
)
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.peaks import Rates
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.core.wall_time import Spent
from profiler_kit.core.work import Work


class Message(Struct, tag=True):
    pass


class Describe(Message):
    """To a worker: what does this machine offer?"""


class Machine(Message):
    devices: dict[str, str]
    """Each device's name, best first."""

    classifiers: list[str]
    environment: dict[str, Any]
    advice: dict[str, str] = {}
    """For each kind of device that is absent, why it may be."""

    free_bytes: dict[str, int] = {}
    """Of each device's memory, where that is known."""


class Validate(Message):
    """To a worker: find the builder and check the configs against it, without building."""

    source: Source
    configs: list[Config]
    plan: Plan = Plan()


class Valid(Message):
    code: Code


class ForwardBounds(Struct, frozen=True):
    """Where a script's forward begins and ends, as far as that depends on how long its lines take.

    The first trial finds it, and later ones are given it, so that a phase means the same in all of them.
    """

    begins_early: bool
    """With the lines before the first model's call."""

    ends_early: bool
    """With the model's call, and without the lines between that and backward."""

    other_functions: list[tuple[str, int]]
    """Those that run within a phase and are no part of it, by name and first line."""


class Start(Message):
    """To a worker: build the workload or start the script, take the first step and warm up."""

    source: Source
    config: Config
    warmup: int | None
    memory_limit_bytes: int | None = None
    plan: Plan = Plan()
    supervises_reads: bool = True
    least_warmup: int = 0
    """These three are for a script, which warms up for as long as the others of its comparison."""

    forward_bounds: ForwardBounds | None = None


class Hold(Message):
    """To a worker: start a script, and stop it before its first step. The same request then lets it go on."""

    request: "Start | Sample"


class Held(Message):
    """From a script that waits before its first step."""


class Started(Message, kw_only=True):
    """What the first steps have shown: from a worker after warm-up, and from a watched loop as it learns more."""

    warm_up: WarmUp
    memory: Memory | None = None
    built_at: float = 0.0
    build_s: float = 0.0
    parameters: int | None = None
    trained_parameters: int | None = None
    weight_ranks: list[int] | None = None
    """The numbers of dimensions that a script's weights have."""

    input_shapes: list[list[int]] = []
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    recipe: list[str] = []
    edits: Edits | None = None
    loads_ahead: str | None = None
    """What might go on loading data during another trial's turn, and so look free."""

    start_cpu_s: float | None = None
    """The CPU time that a script took until its first step. None if it may go on working while it waits."""

    facts: Facts = field(default_factory=Facts)
    environment: dict[str, Any] = {}
    gpu_ids: tuple[str, ...] = ()
    modules: dict[str, str] = {}

    # The parent knows the rest beforehand, except of a script.
    settings: SeenSettings = field(default_factory=SeenSettings)
    versions: dict[str, Any] = {}
    remarks: list[str] = []
    observations: list[Observation] = []
    unchanged: dict[str, str] = {}
    """For each count, such as of workers, that the script had chosen too: how to say so."""

    forward_bounds: ForwardBounds | None = None
    pid: int | None = None
    cores_used: float | None = None
    """These two are of a loop of the user's own that has warmed up. Its stacks are sampled from then on."""

    world_size: int = 1
    ranks: int = 1
    """Those that took steps, which a launcher or the script itself may have started."""

    code: Code | None = None
    """Of the file that took the steps, if only running the command could tell."""

    device_name: str | None = None
    device_memory_bytes: int | None = None
    outer_run: tuple[str, str] | None = None
    """The tracking URI and the id of the active MLflow run."""

    flops_per_step: int | None = None
    flops_left_out: list[str] = []
    tensor_memory: TensorMemory | None = None
    unavailable: dict[str, str] = {}


class Time(Message):
    steps: int
    lead_steps: int = 0
    is_later: bool = False
    """Whether a script only runs on, so that these steps are no part of its mean work."""


class Timed(Message):
    block: Block
    memory: Memory
    warming_up: bool = False
    work: Work | None = None
    skipped: int = 0
    compiled: int = 0
    """A watched loop's skipped and compiled steps are counted here, and are not in the block."""

    sandbox_s: float = 0.0
    """How long a script's trial waited for answers to its file calls."""

    needs_reads_supervised: bool = False
    """Whether its native code has read a file that it wrote."""

    facts: Facts | None = None
    """What a script has shown since its warm-up."""

    spans: PhaseSpans | None = None


class CanSwitch(Message):
    """To a trial that has started: which of these could it be switched to?"""

    configs: list[Config]


class Switchable(Message):
    answers: list[bool]


class Switch(Message):
    """To a trial, between two turns: go on with this config."""

    config: Config


class Switched(Message):
    pass


class EstimatePhases(Message):
    """To a worker whose step is timed whole, after timing."""


class Estimated(Message):
    estimate: PhaseEstimate


class ReadBack(Message):
    """To a worker, after timing: what really ran?"""


class Effects(Message):
    facts: Facts
    observations: list[Observation]
    flops_per_step: int | None = None
    flops_left_out: list[str] = []
    environment: dict[str, Any] = {}
    why_no_flops: str | None = None
    counts_apart: bool = False
    """Whether the FLOPs take a `CountFlops`, since counting them may crash the framework."""


class CountFlops(Message):
    """To a worker, after timing. A workload answers with its `Effects`, and a script with `Counted`."""


class Counted(Message):
    """From a script that has counted the FLOPs of further steps."""

    work: Work


class ReadMemory(Message):
    """To a worker, after timing: take one more step, and follow its tensors."""


class MemoryRead(Message):
    memory: TensorMemory
    why_incomplete: str | None = None


class Predict(Message):
    """To a worker: take a step on tensors that have no storage."""

    source: Source
    config: Config


class Predicted(Message):
    memory: TensorMemory
    levels: list[int]
    """The bytes alive at each operator."""

    notes: list[str] = []
    process_bytes: int = 0
    """What a worker takes before it has a model."""


class TryCompiler(Message):
    """To a worker: compile a small function for this device, and run it."""

    device: str


class Compiled(Message):
    pass


class MeasurePeak(Message):
    device: str
    precision: str
    threads: int | None


class PeakMeasured(Message):
    rates: Rates
    device_name: str | None
    """None for the CPU."""


class Trace(Message):
    path: str
    steps: int
    with_stack: bool
    timed_step_ms: float | None
    """Written into the trace, so that it can say how much tracing slowed the step."""


class Traced(Message):
    native_file: str | None = None
    """Where a profiler has a format of its own: its file, within the trace's folder, for the parent to convert."""

    timed_step_ms: float | None = None


class Untraced(Message):
    """From a watched loop that ends without a trace."""

    reason: str


class Sample(Message):
    """To a worker: sample a short training of a workload or a script, for the numerical check."""

    source: Source
    config: Config
    plan: Plan
    sampling: Sampling


class Sampled(Message):
    sample: TrainingSample


class Alive(Message):
    """A sign of progress during a long request."""


class Failed(Message):
    status: Status
    message: str
    traceback: str | None = None
    bad_usage: bool = False
    hint: str | None = None
    missing_file: bool = False
    """Whether the user's code asked for a file or module that is not there."""

    ended_after: int | None = None
    """The steps that a script took, if all that went wrong is that it came to its end."""

    only_ran_models: bool = False
    """Whether all that went wrong is that a script trained nothing, so that it can be timed as inference."""


class Watch(Message):
    """To each Python below the user's command, as it connects."""

    config: Config
    plan: Plan
    trace: Trace | None = None
    """For a watched script. A trial is asked for its trace."""

    source: Source | None = None
    """For a trial."""

    supervises_reads: bool = True
    least_warmup: int = 0
    forward_bounds: ForwardBounds | None = None
    sampling: Sampling | None = None
    """For the numerical check."""

    holds: bool = False
    """Whether it waits before its first step, for a `Watch` with its final `least_warmup` and `forward_bounds`."""


class Joined(Message):
    """From a process that has taken its first step, and so is a rank."""

    rank: int
    world_size: int
    file: str | None = None
    inference: bool = False
    trace_path: str | None = None
    """Where a watched loop will write its trace."""

    pid: int = field(default_factory=os.getpid)


class NoStep(Message):
    """From a process that has taken no step. It may be a launcher or a helper, of which none was expected."""

    reason: str
    progress: int
    """How near it came to one. The nearest process's reason is the one to give."""

    only_ran_models: bool = False


class ShellsEnded(Message):
    """From a watched script that has taken its `--steps`, and ends the shells above it with SIGTERM."""


class Remark(Message):
    """From a watched loop: something for the report to say."""

    text: str


class Warn(Message):
    """From a script: something that the user should hear at once."""

    text: str


class TimeSpent(Message):
    """From a watched loop, about once a second and as it ends."""

    spent: Spent


class Ended(Message):
    """From a watched loop that has ended."""

    loader: Loader
    run_memory: Memory
    updates_skipped: int = 0
    facts: Facts | None = None


class Stopped(Message):
    """From a watched loop that trains on unmeasured, after a fault of ours."""

    reason: str


class Restart(Message):
    """From a watched script: what looked like inference was only the prelude to training."""


class Finished(Message):
    """A watched rank's results. Under `torchrun -m profiler_kit`, each is sent to rank 0."""

    rank: int
    host: str
    measurement: Measurement
    untraced: str | None
    trace: bytes | None = None


def is_progress(message: Message) -> bool:
    """Whether the answer to a request is still to come."""
    return isinstance(message, Alive | Warn | Joined) or (isinstance(message, Timed) and message.warming_up)
