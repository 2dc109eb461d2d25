"""What is measured of one config, before anything is worked out from it. What was not measured is None, never 0."""

import statistics
from collections.abc import Collection
from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, field, structs

from profiler_kit.core.config import Config, Plan
from profiler_kit.core.coverage import LinesNotRun
from profiler_kit.core.explanations import Explanation, Finding
from profiler_kit.core.facts import Facts, Place
from profiler_kit.core.lines import SampledLines, Slowdown, Stall
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.peaks import Peak
from profiler_kit.core.wall_time import Forecast, RareCost, WallTime
from profiler_kit.core.work import Padding

Status = Literal["ok", "unsupported", "out_of_memory", "error", "crashed", "timeout", "interrupted"]
WHOLE_STEP = "step"
"""The one phase of a step that cannot be marked from within."""

COMPUTE = "compute"
"""What a result calls that phase where it has others beside it, and no estimate to divide it by."""

DATA, COMMUNICATION, OTHER = "data", "communication", "other"
"""The phases that only some steps have: waiting for a batch, waiting for other ranks, and a loop's remainder."""

PHASES = (DATA, "forward", "backward", COMMUNICATION, "update", OTHER)

EPOCH_START, STEADY_WAIT, COPY_TO_DEVICE = "epoch's start", "steady wait", "copy to the device"
"""The parts of `data`."""

GC_COLLECT, EMPTY_CACHE = "gc_collect", "empty_cache"
"""The functions whose calls are timed in a script's steps."""

POWER_CAP = "power cap"
"""The one of a GPU's `throttle_reasons` that is usual in training."""


class GpuSample(Struct, kw_only=True, omit_defaults=True):
    """The driver's view of the whole card, at the end of a block."""

    utilization_percent: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    memory_used_bytes: int | None = None
    energy_j: float | None = None
    """A counter: only differences mean anything."""

    throttle_reasons: list[str] = []


class LiveMemory(Struct, frozen=True):
    """The memory in use between two steps of a watched loop."""

    step: int
    bytes: int
    """In use: by tensors on a GPU, and by all that malloc gave out on a CPU."""

    kept: str | None = None
    """What a step of the warm-up made that is still alive, in words."""


class WorkersMemory(Struct, frozen=True):
    """The memory that a loader's workers share with no other process."""

    steps: int
    """Since the workers started, which may be anew in each epoch."""

    bytes: int


class TimedCalls(Struct):
    """A block's calls of one function from one place. On a GPU, `ms` is how long they held it up."""

    function: str
    place: Place | None
    count: int = 0
    ms: float = 0.0


class Block(Struct, kw_only=True, omit_defaults=True):
    """Consecutive timed steps: one turn of one trial, or a stretch of a watched loop."""

    phase_ms: dict[str, list[float]]
    """Each phase's time in every step."""

    host_ms: dict[str, float] = {}
    """On a GPU, the host's total time in each phase."""

    validation_ms: float = 0.0
    """The time between these steps that went to validation, and is in none of them."""

    lead_steps: int = 0
    """Steps that ran first and were dropped."""

    skipped: list[int] = []
    """The steps whose update the gradient scaler left out."""

    finite: bool = True
    compilations: int = 0
    ended_at: float = 0.0
    """Unix time."""

    wall_s: float = 0.0
    cpu_s: float = 0.0
    system_s: float = 0.0
    page_faults: int | None = None
    """With `system_s`, of the lead steps too."""

    other_cpu_s: float = 0.0
    """CPU time that went to other work on the cores that this trial may use."""

    waited_ms: float | None = None
    """How long the timed steps were ready to run and had no core. None unless only other work can be the cause."""

    rss_bytes: int = 0
    gpu: GpuSample | None = None
    energy_j: float | None = None
    """In a watched loop, what the card used during these steps. None if other work fell between them."""

    samples: int | None = None
    """How many a loader gave in these steps."""

    tokens: int | None = None
    parts_ms: dict[str, dict[str, float]] = {}
    """Within a script's phases, the total time of each model or epoch's start."""

    ranks: list[dict[str, float]] = []
    """Each rank's mean phase times. `phase_ms` is then the slowest rank's."""

    live: LiveMemory | None = None
    calls: list[TimedCalls] = []
    collecting_ms: float | None = None
    """In a script's trial, the garbage collections that Python started by itself."""
    workers: WorkersMemory | None = None

    @property
    def steps(self) -> int:
        return len(next(iter(self.phase_ms.values()), ()))

    def step_ms(self) -> list[float]:
        return [sum(phases) for phases in zip(*self.phase_ms.values(), strict=True)]

    def typical_ms(self) -> float:
        return (statistics.fmean if DATA in self.phase_ms else statistics.median)(self.step_ms())


def with_phases(block: Block, phases: Collection[str]) -> Block:
    ordered = [phase for phase in (*PHASES, WHOLE_STEP) if phase in phases]
    return structs.replace(
        block,
        phase_ms={phase: block.phase_ms.get(phase) or [0.0] * block.steps for phase in ordered},
        host_ms={phase: block.host_ms.get(phase, 0.0) for phase in ordered if block.host_ms},
    )


class Totals(Struct, kw_only=True):
    """Sums over all the counted steps of a watched loop. Its blocks hold only a sample of a long one."""

    steps: int = 0
    phase_ms: dict[str, float] = {}
    samples: float | None = 0
    tokens: float | None = None
    skipped: int = 0
    compiled: int = 0
    """Steps that are left out because something was compiled in them."""

    evaluation_ms: float = 0.0
    """Time between the steps that went to validation, and is left out."""

    def mean_phase_ms(self) -> dict[str, float]:
        return {phase: ms / self.steps for phase, ms in self.phase_ms.items()}


class Memory(Struct, kw_only=True):
    """A trial's peaks since its warm-up."""

    rss_bytes: int
    allocated_bytes: int | None = None
    reserved_bytes: int | None = None
    workers_bytes: int | None = None


class WarmUp(Struct, kw_only=True):
    first_step_ms: float
    steps: int
    step_ms: float
    """A rough step time, for scheduling only."""

    settled: bool | None = None
    """None when the count was given."""

    skipped_updates: int = 0
    compilations: int = 0
    """After the first step."""


class Trial(Struct, kw_only=True):
    """One config in one fresh process."""

    round: int
    sitting: int
    """Trials with the same number were measured together, and can be paired. The stored format fixes this name."""

    took_turns: bool = False
    start_s: float = 0.0
    """From asking for a process to having a model, less `build_s`."""

    build_s: float = 0.0
    warm_up: WarmUp
    memory: Memory | None = None
    blocks: list[Block] = []
    later: list[Block] = []
    """The steps that a script's long trial took after `blocks`."""

    unfinished_s: float | None = None
    """How long the next steps after those had taken when the trial was stopped."""

    totals: Totals | None = None
    node: str | None = None
    """The cluster's node that it ran on."""


class Rank(Struct, kw_only=True):
    """One data-parallel process, and its mean step."""

    rank: int
    step_ms: float
    phase_ms: dict[str, float]
    host: str | None = None
    trace: str | None = None


class PhaseEstimate(Struct, kw_only=True):
    """The phases of a step that is timed whole, from a separate pass that times its parts."""

    phase_ms: dict[str, float]
    sum_over_step: float
    """How well the parts added up to the whole step in that pass."""


class Compared(Struct, kw_only=True):
    """How much of two trainings the numerical check compared."""

    samples: int = 0
    loaders: int = 0
    epochs: int = 0
    cut_short: bool = False
    """Whether some epoch was not read to its end."""

    not_reached: list[str] = []
    """The datasets of the loaders that gave no batch."""

    first_step: bool = False
    updates: int = 0
    state: list[str] = []
    """What was compared after those updates: `weights`, `buffers`, and `copies` of the weights."""

    ranks: int = 1
    """How many trained together. Only the first was compared."""


class Numerics(Struct, kw_only=True):
    """Whether a config trains what the script as written does, or a workload in fp32 eager."""

    ok: bool | None
    """None when the check could not tell."""

    message: str = ""
    errors: dict[str, float | None] = {}
    """Relative error of the loss, outputs and gradients, and of the worst tensor's updates. None is not finite."""

    limits: dict[str, float] = {}
    data_differs: bool = False
    compared: Compared | None = None
    files: list[str] = []
    digest: str | None = None
    """Of a script's settings, its arguments and those files. `watch` need not repeat a check that has the same."""


class Code(Struct, kw_only=True):
    """A script, or the source file of a model's builder."""

    file: str | None = None
    sha256: str | None = None
    git_commit: str | None = None
    git_clean: bool | None = None
    """Whether the tracked files were unchanged, and the file is one of them."""

    project: str | None = None
    """The name of its repository, or else of its folder."""

    modules: dict[str, str] | UnsetType = UNSET
    """A digest of each module of the user's own that a trial imported."""


class Observation(Struct, frozen=True):
    """Something that the timings cannot show. `reason` is only ever printed."""

    kind: Literal[
        "concurrent_run",
        "gpu_shared",
        "back_to_back",
        "setting_had_no_effect",
        "not_inspected",
        "uploads_held_back",
        "sandbox_overhead",
    ]
    subject: str = ""
    """The setting that had no effect, or the inspection that failed."""

    reason: str = ""


class Measurement(Struct, kw_only=True):
    """One config's raw samples, which the parent appends as they arrive. `Result` explains the fields."""

    config: Config
    plan: Plan = Plan()
    label: str = ""
    folder: str = ""
    study: str | None = None
    device_name: str | None = None
    code: Code | None = None
    status: Status = "interrupted"
    message: str | None = None
    traceback: str | None = None
    trials: list[Trial] = []
    solo_blocks: list[Block] = []
    ranks: list[Rank] = []
    wall_s: WallTime | None = None
    rare_costs: list[RareCost] = []
    forecast: Forecast | None = None
    run_memory_bytes: int | None = None
    parameters: int | None = None
    trained_parameters: int | None = None
    real_tokens_per_step: float | None = None
    largest_input_shapes: list[list[int]] | None = None
    padding: Padding | None = None
    input_shapes: list[list[int]] = []
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    flops_per_step: int | None = None
    flops_left_out: list[str] = []
    peak: Peak | None = None
    tensor_memory: TensorMemory | None = None
    unavailable: dict[str, str] = {}
    facts: Facts = field(default_factory=Facts)
    environment: dict[str, Any] = {}
    recipe: list[str] = []
    phase_estimate: PhaseEstimate | None = None
    numerics: Numerics | None = None
    lines_not_run: LinesNotRun | None = None
    trace: str | None = None
    analysis: Explanation | None = None
    sampled: SampledLines | None = None
    stalls: list[Stall] = []
    slowdown: Slowdown | None = None
    mlflow_run_id: str | None = None
    observations: list[Observation] = []
    observed: list[Finding] = []
    """The observations of a stored run, which keeps them as findings."""

    @property
    def devices(self) -> int:
        """The number of devices that share the step's FLOPs."""
        return self.config.ranks * (self.facts.operators.cards or 1)

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "interrupted")
