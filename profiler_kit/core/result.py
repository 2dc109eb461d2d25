"""What a run stores. `run.json` is a `Run` as JSON; what was not measured is None, never 0."""

import statistics
from typing import Any, Literal

from msgspec import Struct

from profiler_kit.core.config import Config, Plan
from profiler_kit.core.explanations import Change, Explanation
from profiler_kit.core.finding import Finding

SCHEMA_VERSION = 1

Status = Literal["ok", "unsupported", "out_of_memory", "error", "crashed", "timeout", "interrupted"]
WHOLE_STEP = "step"
"""The one phase of a step that cannot be marked from within."""

COMPUTE = "compute"
"""What a result calls that phase where it has others beside it, and no estimate to divide it by."""

DATA, COMMUNICATION, OTHER = "data", "communication", "other"
"""The phases that only some steps have: waiting for a batch, waiting for other ranks, and a loop's remainder."""

PHASES = (DATA, "forward", "backward", COMMUNICATION, "update", OTHER)

Verdict = Literal["faster", "slower", "same", "unclear"]


class GpuSample(Struct, kw_only=True, omit_defaults=True):
    """The driver's view of the whole card, at the end of a block."""

    utilization_percent: float | None = None
    power_w: float | None = None
    sm_clock_mhz: float | None = None
    memory_used_bytes: int | None = None
    energy_j: float | None = None
    """A counter: only differences mean anything."""

    throttle_reasons: list[str] = []


class Block(Struct, kw_only=True, omit_defaults=True):
    """Consecutive timed steps: one turn of one trial."""

    phase_ms: dict[str, list[float]]
    """Each phase's time in every step."""

    host_ms: dict[str, float] = {}
    """On a GPU, the host's total time in each phase."""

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
    other_cpu_s: float = 0.0
    """CPU time that went to other work on the cores that this trial may use."""

    waited_ms: float | None = None
    """How long the timed steps were ready to run and had no core. None unless only other work can be the cause."""

    rss_bytes: int = 0
    gpu: GpuSample | None = None
    samples: int | None = None
    """How many a loader gave in these steps."""

    ranks: list[dict[str, float]] = []
    """Each rank's mean phase times. `phase_ms` is then the slowest rank's."""

    def step_ms(self) -> list[float]:
        return [sum(phases) for phases in zip(*self.phase_ms.values(), strict=True)]

    def typical_ms(self) -> float:
        return (statistics.fmean if DATA in self.phase_ms else statistics.median)(self.step_ms())


class Totals(Struct, kw_only=True):
    """Sums over all the counted steps of a watched loop. Its blocks hold only a sample of a long one."""

    steps: int = 0
    phase_ms: dict[str, float] = {}
    samples: float | None = 0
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
    """Trials with the same number were measured together, and can be paired."""

    took_turns: bool = False
    start_s: float = 0.0
    """From asking for a process to having a model, less `build_s`."""

    build_s: float = 0.0
    warm_up: WarmUp
    memory: Memory | None = None
    blocks: list[Block] = []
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


class StepTime(Struct, frozen=True):
    median: float
    mean: float
    p95: float | None
    """None under 20 steps."""


class Comparison(Struct, kw_only=True):
    """Throughput over the baseline's, with its 95% interval."""

    speedup: float
    low: float | None
    high: float | None
    verdict: Verdict
    rounds: int = 0
    paired: bool = True
    note: str | None = None
    regression: bool = False
    """Whether the interval shows a slow-down beyond `--fail-slower`."""

    why: list[Change] | None = None
    """The kinds of work that moved most, in milliseconds for one baseline batch. None without both traces."""


class Numerics(Struct, kw_only=True):
    """Agreement with the fp32 eager model."""

    ok: bool | None
    """None when the check could not tell."""

    message: str = ""
    errors: dict[str, float | None] = {}
    """Relative error of the loss, outputs and gradients; None where it is not finite."""

    limits: dict[str, float] = {}


class GpuUse(Struct, kw_only=True):
    utilization_percent: float | None
    power_w: float | None
    sm_clock_mhz: float | None
    memory_used_bytes: int | None
    energy_j_per_sample: float | None
    throttle_reasons: list[str]


class Code(Struct, kw_only=True):
    """The source file of a model's builder."""

    file: str | None = None
    sha256: str | None = None
    git_commit: str | None = None
    git_clean: bool | None = None
    """Whether the tracked files were unchanged, and the file is one of them."""


class Result(Struct, kw_only=True):
    """One config's row."""

    config: Config
    label: str = ""
    status: Status = "interrupted"
    message: str | None = None
    step_ms: StepTime | None = None
    phase_ms: dict[str, float | None] | None = None
    phase_estimate: PhaseEstimate | None = None
    """Where this is set, `phase_ms` is an estimate: the median step, divided in these proportions."""

    averaged: bool = False
    """Whether the phases, throughput and speed-up come from the mean step. A loader's waits come in bursts, which
    a median would hide."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    first_step_ms: float | None = None
    compile_s: float | None = None
    break_even_steps: int | None = None
    peak_memory_bytes: int | None = None
    """The allocator's peak on a GPU; the process's peak resident size on a CPU."""

    peak_reserved_bytes: int | None = None
    parameters: int | None = None
    flops_per_step: int | None = None
    """A multiply-add counts 2."""

    flops_per_s: float | None = None
    flops_left_out: list[str] = []
    """Heavy operators with no formula. With any, the count is a lower bound."""

    skipped_updates: int | None = None
    timed_steps: int | None = None
    baseline: int | None = None
    """The index of the result that this one is compared with."""

    comparison: Comparison | None = None
    numerics: Numerics | None = None
    findings: list[Finding] = []
    trace: str | None = None
    mlflow_run_id: str | None = None
    ranks: list[Rank] = []
    exposed_communication_ms: float | None = None
    """How long the slowest rank waits for gradients after its own backward has ended."""

    scaling_efficiency: float | None = None
    """The gain in throughput over the same config on fewer ranks, divided by the gain in ranks."""

    nodes: list[str] = []

    study: str | None = None
    run_id: str | None = None
    """In a comparison of stored runs, the run that this result comes from."""

    plan: Plan = Plan()
    folder: str = ""
    """The name of this config's folder within the run's."""

    device_name: str | None = None
    code: Code | None = None
    input_shapes: list[list[int]] = []
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    applied: dict[str, Any] = {}
    """What really ran, read back from the framework."""

    recipe: list[str] = []
    """The lines that apply this config in a loop of your own."""

    host_phase_ms: dict[str, float] | None = None
    cpu_cores_used: float | None = None
    gpu: GpuUse | None = None
    analysis: Explanation | None = None
    """What its trace shows."""

    traceback: str | None = None
    observed: list[Finding] = []
    """The findings that were seen first-hand. The rest of `findings` follow from the timings."""

    trials: list[Trial] = []
    solo_blocks: list[Block] = []
    """Steps run with the GPU to themselves after a round of turns, for power and energy only."""

    @property
    def totals(self) -> Totals | None:
        """Only a watched loop has them, in its one trial."""
        return self.trials[0].totals if self.trials else None

    @property
    def typical_ms(self) -> float | None:
        """The step that the phases add up to."""
        if self.step_ms is None:
            return None
        return self.step_ms.mean if self.averaged else self.step_ms.median


class Best(Struct, kw_only=True):
    """The config to use among a baseline and its candidates, as indexes into the results."""

    baseline: int
    best: int
    ties: list[int] = []


class Difference(Struct, frozen=True):
    """A setting or a fact of the environment on which compared runs differ, with each result's value."""

    name: str
    values: list[str]


class Upload(Struct, kw_only=True):
    """Where a run stands in MLflow."""

    uri: str
    experiment: str
    experiment_id: str | None = None
    parent_run_id: str | None = None
    error: str | None = None


class Script(Struct, kw_only=True):
    """What `profkit watch` ran."""

    arguments: list[str]
    exit_code: int | None = None
    """Negative for a signal."""


class Run(Struct, kw_only=True):
    """One invocation and all its results."""

    schema_version: int = SCHEMA_VERSION
    id: str
    created_utc: str
    name: str | None = None
    tags: dict[str, str] = {}
    scope: str = (
        "Each step is timed on one batch that is already on the device: forward with the loss, backward "
        "and the optimizer update, or forward alone for inference. Data loading is not timed."
    )
    environment: dict[str, Any] = {}
    results: list[Result] = []
    best: list[Best] = []
    notes: list[str] = []
    differences: list[Difference] = []
    interrupted: bool = False
    watched: bool = False
    """Whether it comes from a loop of the user's own."""

    script: Script | None = None
    cluster: str | None = None
    mlflow: Upload | None = None
    mlflow_outer_run_id: str | None = None
    """The user's own MLflow run, under which this one nests."""

    folder: str | None = None
    """Where the run was loaded from. It is not stored, so that a run can be moved."""

    def __repr__(self) -> str:
        return f"<Run {self.id}: {', '.join(f'{r.label} ({r.status})' for r in self.results)}>"
