"""What a run stores. `run.json` is a `Run` as JSON; what was not measured is None, never 0."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType, structs

from profiler_kit.core.config import Config, Plan
from profiler_kit.core.coverage import Coverage, LinesNotRun
from profiler_kit.core.edits import Patched
from profiler_kit.core.explanations import Change, Explanation, Finding
from profiler_kit.core.facts import Facts, from_applied
from profiler_kit.core.lines import Line, LineChange, SampledLines, Slowdown, Stall
from profiler_kit.core.measurement import Block, Code, Numerics, PhaseEstimate, Rank, Status, Totals, Trial
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.peaks import Peak
from profiler_kit.core.search import Tried, Tuning
from profiler_kit.core.wall_time import Forecast, RareCost, WallTime
from profiler_kit.core.work import Padding

SCHEMA_VERSION = 1

Verdict = Literal["faster", "slower", "same", "unclear"]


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
    step_ms: float | None = None
    """The step that gives this speed-up, held against the baseline's. `Result.step_ms` is of the steps as they came,
    and so also holds what the machine's speed did meanwhile."""

    unclear_because: Literal["machine", "processes", "time", "later_steps"] | None = None
    """What keeps the interval wide: the machine's noise, differences between processes, too little time, or
    a script's later steps, which differ from the timed ones."""

    steps_to_settle: int | None = None
    """The `--steps` that would time those in every round."""

    rounds: int = 0
    paired: bool = True
    note: str | None = None
    regression: bool = False
    """Whether the interval shows a slow-down beyond `--fail-slower`, or that of `with_validation` does."""

    with_validation: "Comparison | None" = None
    """Of the steps together with the validation between them. None where the trials met none."""

    why: list[Change] | None = None
    """The kinds of work that moved most, in milliseconds for one baseline batch. None without both traces."""

    lines: list[LineChange] = []
    """The lines of a script that account for the difference, on the same scale."""


class GpuUse(Struct, kw_only=True):
    utilization_percent: float | None
    power_w: float | None
    sm_clock_mhz: float | None
    memory_used_bytes: int | None
    energy_j_per_sample: float | None
    throttle_reasons: list[str]


class Result(Struct, kw_only=True):
    """One config's row. `analysis.results.assemble` makes it, and nothing changes it."""

    config: Config
    label: str = ""
    status: Status = "interrupted"
    message: str | None = None
    step_time_ms: float | None = None
    """The step that every report shows. For a config that took turns with its baseline, it is the one that gives
    the speed-up, and for any other `typical_ms`. All other times and rates are of the steps as they were timed."""

    step_ms: StepTime | None = None
    phase_ms: dict[str, float | None] | None = None
    phase_parts_ms: dict[str, dict[str, float]] = {}
    """Within a script's phases, the mean time of each model, named function or epoch's start."""

    lines: list[Line] = []
    """Of a loop of the user's own: the lines that take the most time, the largest first."""

    phase_estimate: PhaseEstimate | None = None
    """Where this is set, `phase_ms` is an estimate: the median step, divided in these proportions."""

    averaged: bool = False
    """Whether the phases, throughput and speed-up come from the mean step. A loader's waits come in bursts, which
    a median would hide."""

    validation_ms_per_step: float | None = None
    """What was left out of a script's timed steps as validation, divided among them."""

    wall_s: WallTime | None = None
    rare_costs: list[RareCost] = []
    forecast: Forecast | None = None
    """These three are of a watched run."""

    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    real_tokens_per_s: float | None = None
    first_step_ms: float | None = None
    compile_s: float | None = None
    break_even_steps: int | None = None
    peak_memory_bytes: int | None = None
    """The allocator's peak on a GPU; the process's peak resident size on a CPU."""

    peak_reserved_bytes: int | None = None
    run_memory_bytes: int | None = None
    """The same peak over a watched script's whole run, with its evaluation and our trace."""

    workers_memory_bytes: int | None = None
    """The most that a loader's workers added to the memory of the training process."""

    parameters: int | None = None
    trained_parameters: int | None = None
    flops_per_step: int | None = None
    """A multiply-add counts 2."""

    flops_per_s: float | None = None
    flops_left_out: list[str] = []
    """Operators with no formula. With any, the count is a lower bound."""

    mfu: float | None = None
    """`flops_per_s` over the peak of all its devices, from 0 to 1."""

    peak: Peak | None = None
    tensor_memory: TensorMemory | None = None
    unavailable: dict[str, str] = {}
    """For `mfu`, `tensor_memory` and `lines`: why it is missing, wholly or in part."""

    pareto_optimal: bool | None = None
    """Whether no other config of its comparison beats it on both time and memory. None if all need about as much."""

    updates_skipped: int | None = None
    """Steps whose update the gradient scaler left out, in the warm-up too."""

    skipped_updates: int | None = None
    """Those among the timed steps."""

    timed_steps: int | None = None
    coverage: Coverage | None = None
    lines_not_run: LinesNotRun | None = None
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

    run_name: str | UnsetType = UNSET
    """That run's name, or else its id."""

    plan: Plan = Plan()
    folder: str = ""
    """The name of this config's folder within the run's."""

    device_name: str | None = None
    code: Code | None = None
    input_shapes: list[list[int]] = []
    samples_per_step: int | None = None
    tokens_per_step: int | None = None
    real_tokens_per_step: float | None = None
    """Those that are not padding."""

    padding: Padding | None = None
    largest_input_shapes: list[list[int]] | None = None
    """Of the timed steps, if they were not all given the same shapes."""

    applied: dict[str, Any] = {}
    """What really ran, read back from the framework: `facts` as a flat dict."""

    environment: dict[str, Any] = {}
    """The state of the process that it was measured in. The machine and the versions are in the run's."""

    recipe: list[str] = []
    """The lines that apply this config in a loop of your own."""

    host_phase_ms: dict[str, float] | None = None
    cpu_cores_used: float | None = None
    page_faults_per_step: float | None = None
    system_ms_per_step: float | None = None
    """CPU time in the kernel, over all threads."""

    gpu: GpuUse | None = None
    analysis: Explanation | None = None
    """What its trace shows."""

    sampled: SampledLines | None = None
    stalls: list[Stall] = []
    slowdown: Slowdown | None = None
    traceback: str | None = None
    observed: list[Finding] = []
    """The findings that were seen first-hand. The rest of `findings` follow from the timings."""

    trials: list[Trial] = []
    solo_blocks: list[Block] = []
    """Steps run with the GPU to themselves after a round of turns, for power and energy only."""

    @property
    def facts(self) -> Facts:
        return from_applied(self.applied)

    @property
    def totals(self) -> Totals | None:
        """A watched loop's sums over all its steps. None for any other result."""
        return self.trials[0].totals if self.trials else None

    @property
    def typical_ms(self) -> float | None:
        """The step as it was timed, which the phases add up to."""
        if self.step_ms is None:
            return None
        return self.step_ms.mean if self.averaged else self.step_ms.median

    def corrected(self) -> "Result":
        """A copy for reports, whose times and rates are scaled to agree with `step_time_ms`."""
        if not (self.step_ms and self.typical_ms and self.step_time_ms) or self.step_time_ms == self.typical_ms:
            return self
        factor, step = self.step_time_ms / self.typical_ms, self.step_ms

        def scaled(times: dict[str, Any]) -> dict[str, Any]:
            return {name: ms and ms * factor for name, ms in times.items()}

        rates = ("samples_per_s", "tokens_per_s", "real_tokens_per_s", "flops_per_s", "mfu")
        return structs.replace(
            self,
            step_ms=StepTime(step.median * factor, step.mean * factor, step.p95 and step.p95 * factor),
            phase_ms=self.phase_ms and scaled(self.phase_ms),
            phase_parts_ms={phase: scaled(parts) for phase, parts in self.phase_parts_ms.items()},
            lines=[structs.replace(each, ms_per_step=each.ms_per_step * factor) for each in self.lines],
            ranks=[
                structs.replace(each, step_ms=each.step_ms * factor, phase_ms=scaled(each.phase_ms))
                for each in self.ranks
            ],
            exposed_communication_ms=self.exposed_communication_ms and self.exposed_communication_ms * factor,
            **{name: (rate := getattr(self, name)) and rate / factor for name in rates},
        )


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
    """How the user's script was run."""

    program: str | None = None
    """The first word of a command, which `arguments` follow. None for a file or a module."""

    arguments: list[str]
    torchrun: bool = False
    exit_code: int | None = None
    """Of a watched script. Negative for a signal."""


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

    search: list[Tried] = []
    """Of `tune`: every config that it tried, but the baseline."""

    tuning: Tuning | None = None
    patch: str | None = None
    """The path of the diff that gives a script its best config. It holds source code, so it is never uploaded."""

    patched: Patched | None = None
    script: Script | None = None
    cluster: str | None = None
    mlflow: Upload | None = None
    mlflow_outer_run_id: str | None = None
    """The user's own MLflow run, under which this one nests."""

    folder: str | None = None
    """Where the run was loaded from. It is not stored, so that a run can be moved."""

    unsaved: str | UnsetType = UNSET
    """The note that says why the last save failed, if it did. It is not stored either."""

    def __post_init__(self) -> None:
        """Give the results of an earlier release their `step_time_ms`."""
        for index, result in enumerate(self.results):
            if result.step_time_ms or not result.step_ms:
                continue
            found = result.comparison
            if found and found.step_ms is None and (baseline := self.results[result.baseline or 0]).typical_ms:
                ours, theirs = result.samples_per_step, baseline.samples_per_step
                batches = ours / theirs if ours and theirs else 1.0
                found = structs.replace(found, step_ms=baseline.typical_ms * batches / found.speedup)
            step_ms = (found and found.step_ms) or result.typical_ms
            self.results[index] = structs.replace(result, comparison=found, step_time_ms=step_ms)

    def __repr__(self) -> str:
        return f"<Run {self.id}: {', '.join(f'{r.label} ({r.status})' for r in self.results)}>"
