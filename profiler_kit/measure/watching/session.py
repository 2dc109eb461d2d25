"""One watched loop's run, from its first message until it is stored and uploaded."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.analysis.findings import diagnose
from profiler_kit.analysis.summary import summarize
from profiler_kit.core import messages as m
from profiler_kit.core import values
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import DATA, WHOLE_STEP, Code, Memory, PhaseEstimate, Result, Status, Trial, WarmUp
from profiler_kit.measure import host
from profiler_kit.measure.options import RunOptions, plan_of, read_options, run_options_of
from profiler_kit.measure.watching.tally import Tally
from profiler_kit.reports.document import duration
from profiler_kit.storage import store
from profiler_kit.tracking import exporting, mlflow

SAVE_EVERY_S = 30.0
SCOPE = (
    "Timed in a loop of your own. A step is all that happens from one optimizer update to the next, data loading "
    "included. Validation, warm-up and the traced steps are left out."
)


def read_watch_options(given: Mapping[str, Any]) -> tuple[Plan, RunOptions]:
    checked = read_options({name: value for name, value in given.items() if name != "trace_after"})
    plan, options = plan_of(checked), run_options_of(checked)
    if (after := given.get("trace_after")) is not None:
        plan = structs.replace(plan, trace_after=values.whole_number(after, "--trace-after", least=1))
    if options.mlflow:
        mlflow.require()
    return structs.replace(plan, numerics=False), options


class Session:
    def __init__(self, config: Config, plan: Plan, options: RunOptions, code: Code | None) -> None:
        self._options, self._uri = options, options.tracking_uri
        self._made_runs_dir = not options.runs_dir.exists()
        self.run = run = store.create(options.runs_dir)
        self._claim = ExitStack()
        self._claim.enter_context(store.claimed(store.folder_of(run)))
        label = os.path.basename(config.model)
        config = structs.replace(config, batch_size=None, seed=None, loss_scaling=None)
        self.result = Result(config=config, label=label, plan=plan, code=code, folder=store.folder_name(0, label))
        run.name, run.tags, run.scope, run.results = options.name, options.tag, SCOPE, [self.result]
        run.environment, run.watched, run.interrupted = host.environment(), True, True
        self.folder = store.folder_of(run) / self.result.folder
        self.folder.mkdir()
        paths = str(self.folder / store.TRACE_FILE), str(self.folder / store.XSPACE_FILE)
        self.trace_request = m.Trace(*paths, plan.trace_steps, plan.with_stack, None)
        self.began: m.Began | None = None
        self._remarks: dict[str, None] = {}
        self._warming, self._timed = Tally(), Tally()
        self._memory: Memory | None = None
        self._save_at = time.monotonic()

    def receive(self, message: m.Message) -> None:
        match message:
            case m.Stepped():
                (self._warming if message.warming_up else self._timed).add(message)
                self._memory = message.memory
                if self._timed.totals.steps and time.monotonic() >= self._save_at:
                    self._save_at = time.monotonic() + SAVE_EVERY_S
                    self._update()
                    store.keep(self.run)
            case m.Began():
                self._begin(message)
            case m.Traced():
                self.result.trace = self.trace_request.path
            case m.Remark():
                self._remarks[message.text] = None

    def _begin(self, began: m.Began) -> None:
        run, result, options, self.began = self.run, self.result, self._options, began
        result.config = structs.replace(result.config, **{"threads": host.logical_cores()} | began.settings)
        result.applied, result.parameters = began.applied, began.parameters
        result.device_name = began.device_name or run.environment["cpu"]
        run.environment |= began.environment
        self._remarks |= dict.fromkeys(began.remarks)
        if options.mlflow:
            if began.outer_run and mlflow.tracking_uri(self._uri or began.outer_run[0]) == began.outer_run[0]:
                self._uri, run.mlflow_outer_run_id = began.outer_run
            run.mlflow = mlflow.intent(self._uri, options.experiment)

    def conclude(self, status: Status, message: str | None) -> None:
        """The loop is over."""
        self.result.status, self.result.message = status, message
        self.run.interrupted = status == "interrupted"
        self._update()

    def note_other_ranks(self) -> None:
        if self.began and self.began.world_size > 1:
            self.run.notes.append(
                f"This is one of {self.began.world_size} ranks, and the throughput is its own. "
                "`torchrun ... -m profiler_kit watch SCRIPT` gives all of them in one run."
            )

    def why_unmeasured(self) -> str:
        if self.began is None:
            return " ".join(["No training step was seen.", *self._remarks])
        totals = [self._warming.totals, self._timed.totals]
        if any(each.skipped for each in totals):
            return "No step can be counted: the gradient scaler skipped every update."
        if any(each.compiled for each in totals):
            return "No step can be counted: something was compiled in each of them."
        return " ".join(self._remarks) or "Only one step was seen, and a first step says little. Let it take more."

    def _update(self) -> None:
        result, notes = self.result, list(self._remarks)
        tally = self._timed if self._timed.totals.steps else self._warming
        if self.began and (totals := tally.totals).steps:
            warming = self._warming.totals
            warm_up = WarmUp(
                first_step_ms=self.began.first_step_ms,
                steps=0 if tally is self._warming else warming.steps + warming.skipped + warming.compiled,
                step_ms=sum(totals.phase_ms.values()) / totals.steps,
            )
            result.trials = [
                Trial(round=0, sitting=0, warm_up=warm_up, memory=self._memory, blocks=tally.blocks(), totals=totals)
            ]
            result.samples_per_step = max(1, round(totals.samples / totals.steps)) if totals.samples else None
            if tally is self._warming:
                notes.append("The loop ended during warm-up, so these are its first steps, which are often slower.")
            if totals.evaluation_ms:
                notes.append(f"Validation between these steps took {duration(totals.evaluation_ms)}, and is left out.")
            if (samples := result.samples_per_step or 0) >= 1.5 * (result.config.batch_size or samples or 1):
                notes.append(f"A step takes several batches: {samples:,} samples on average.")
        self.run.notes = notes + [note for note in self.run.notes if note.startswith(store.UNSAVED)]
        self._summarize()

    def _summarize(self) -> None:
        result = self.run.results[0]
        summarize(result)
        result.findings = diagnose(result, self.run.environment["logical_cores"])
        if result.config.precision == "fp16" and result.config.framework != "torch":
            result.skipped_updates = None  # Keras skips on the device, and asking would make the loop wait.

    def publish(self) -> None:
        with self._claim:
            _estimate_phases(self.run.results[0])
            self._summarize()
            store.keep(self.run)
            exporting.export(self.run, self._uri, self._options.experiment)

    def discard(self) -> None:
        self._claim.close()
        shutil.rmtree(store.folder_of(self.run), ignore_errors=True)
        if self._made_runs_dir:
            with suppress(OSError):
                store.folder_of(self.run).parent.rmdir()


def _estimate_phases(result: Result) -> None:
    """A step that is one compiled call cannot be marked from within, but its trace may show the parts."""
    totals = result.totals
    if not (result.trace and totals and {DATA, WHOLE_STEP} <= totals.phase_ms.keys()):
        return
    from profiler_kit.traces.explain import explain_file

    with suppress(ProfkitError):
        found = explain_file(Path(result.trace))
        times = found.phase_device_ms or found.phase_ms
        parts = {name: times.get(name, 0.0) for name in ("forward", "backward", "update")}
        if all(parts.values()):
            whole_ms = totals.mean_phase_ms()[WHOLE_STEP]
            result.phase_estimate = PhaseEstimate(phase_ms=parts, sum_over_step=sum(parts.values()) / whole_ms)
