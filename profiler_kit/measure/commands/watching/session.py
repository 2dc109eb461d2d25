"""One watched loop's run, from its first message until it is stored and uploaded."""

import copy
import logging
import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from msgspec import structs

from profiler_kit.analysis.results import results_of
from profiler_kit.core import allocators, messages as m, nvml
from profiler_kit.core.config import UNKNOWN, Config, Plan, given_to_script
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import (
    Code,
    Measurement,
    Memory,
    Status,
    Trial,
    WarmUp,
)
from profiler_kit.core.options import going_to, read_options
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure.commands import runner
from profiler_kit.measure.commands.watching.tally import Tally
from profiler_kit.measure.request.options import RunOptions, axes_of, check_for_script
from profiler_kit.measure.schedule import peaks, samples
from profiler_kit.measure.workers import host
from profiler_kit.reports.text import duration
from profiler_kit.storage import store
from profiler_kit.tracking import exporting, mlflow

SAVE_EVERY_S = 30.0
SCOPE = (
    "Timed in a loop of your own. A step is all that happens from one optimizer update to the next, data loading "
    "included. Validation, warm-up and the traced steps are left out."
)

log = logging.getLogger(__name__)


def read_watch_options(given: Mapping[str, Any]) -> tuple[Plan, RunOptions, dict[str, Any]]:
    """The last holds the settings to train with, by their flat names."""
    checked = read_options("watch", given, for_script=True)
    plan, options = Plan(**going_to("plan", checked)), RunOptions(**going_to("run", checked))
    if options.mlflow:
        mlflow.require()
    check_for_script(checked)
    lists = axes_of(checked)
    for name, items in lists.items():
        if len(items) > 1:
            flag = f"--{name.replace('.', ' ', 1) if '.' in name else name.replace('_', '-')}"
            raise ProfkitError(f"watch trains with one value of {flag}.", "To compare several, use `profkit run`.")
    settings = {name: items[0] for name, items in lists.items()} | {"inference": checked.get("inference", False)}
    return structs.replace(plan, numerics=False), options, settings


class Session:
    def __init__(
        self, config: Config, plan: Plan, options: RunOptions, code: Code | None, arguments: Sequence[str] = ()
    ) -> None:
        """`arguments` are the script's. Its errors may quote the secrets among them, or those of `config`."""
        self._secrets = Secrets()
        self._secrets.hide_arguments(arguments)
        config = config.without_secrets(self._secrets)
        self._options, self._uri = options, options.tracking_uri
        self._made_runs_dir = not options.runs_dir.exists()
        self.run = run = store.create(options.runs_dir, even_if_full=True)
        self._claim = ExitStack()
        self._claim.enter_context(store.claimed(store.folder_of(run)))
        label = os.path.basename(config.model)
        self._asked = config = structs.replace(config, batch_size=None, seed=None, loss_scaling=None)
        self.measurement = Measurement(
            config=config, label=label, plan=plan, code=code, folder=store.folder_name(0, label)
        )
        run.name, run.tags, run.scope = options.name, options.tag, SCOPE
        run.environment, run.watched, run.interrupted = host.environment(), True, True
        with suppress(OSError):  # The training goes on without our disk, and the first save says so.
            (folder := store.folder_of(run) / self.measurement.folder).mkdir()
        self.trace_request = m.Trace(str(folder / store.TRACE_FILE), plan.trace_steps, plan.with_stack, None)
        self.began: m.Began | None = None
        self.failure: m.Failed | None = None
        self.untraced: str | None = None
        """Why there is no trace, though one was wanted."""

        self.has_stopped = False
        """Whether a fault of ours has ended the measuring, so that no more steps will come."""

        self._updates_skipped = 0
        self._traced: m.Traced | None = None
        self._remarks: dict[str, None] = {}
        self._warming, self._timed = Tally(), Tally()
        self._memory: Memory | None = None
        self._save_at = time.monotonic()
        # Only where the loop's process is still to start, and alone: else its own use would pass for another's.
        self.cards: dict[str, nvml.CardState] = {}

    def receive(self, message: m.Message) -> None:
        match message := self._secrets.hide_in(message):
            case m.Timed():
                (self._warming if message.warming_up else self._timed).add(message)
                self._memory = message.memory
                if self._timed.totals.steps and time.monotonic() >= self._save_at:
                    self._save_at = time.monotonic() + SAVE_EVERY_S
                    self._update()
                    self._save()
            case m.Began():
                self._begin(message)
            case m.Traced():
                self._traced = message
                if not message.native_file:
                    self._add_trace()
            case m.Untraced():
                self.untraced = message.reason
            case m.Remark():
                self._remarks[message.text] = None
            case m.Warn():
                log.warning("%s", message.text)
            case m.Stopped():
                self.has_stopped, self._remarks[message.reason] = True, None
                log.warning("%s. The training goes on.", message.reason.rstrip("."))
            case m.Failed():
                self.failure = message
            case m.Restart():
                self.began, self._traced, self.measurement.trace, self.measurement.trials = None, None, None, []
                self._warming, self._timed = Tally(), Tally()
            case m.Ended():
                self._updates_skipped = message.updates_skipped
                self.measurement.facts |= Facts(loader=message.loader)
                on_cpu, memory = self.measurement.config.device in ("cpu", UNKNOWN), message.run_memory
                self.measurement.run_memory_bytes = memory.rss_bytes if on_cpu else memory.allocated_bytes

    def _begin(self, began: m.Began) -> None:
        run, measurement, options, self.began = self.run, self.measurement, self._options, began
        samples.add_facts(measurement, began)
        samples.add_other_programs(measurement, nvml.state_of(began.gpu_ids, self.cards))
        for new in (each for each in began.observations if each not in measurement.observations):
            log.warning("%s", new.reason)  # Now, since the training may go on for days.
        samples.add_effects(measurement, began.observations)
        # The config says what ran: each setting that took effect, and for the rest what was seen.
        given = {name: getattr(self._asked, name) for name in given_to_script(self._asked)}
        failed = {name: getattr(Config(model=""), name) for name in given if name in measurement.facts.no_effect}
        took_effect = {name: value for name, value in given.items() if name not in failed}
        if "allocator" in measurement.facts.no_effect:
            failed["allocator"] = allocators.DEFAULT
        seen = {"threads": host.logical_cores()} | failed | began.settings.config_fields() | took_effect
        measurement.config = structs.replace(self._asked, **seen)
        measurement.device_name = began.device_name or run.environment["cpu"]
        run.environment |= began.versions
        self._remarks |= dict.fromkeys(began.remarks)
        if options.mlflow:
            if began.outer_run and mlflow.tracking_uri(self._uri or began.outer_run[0]) == began.outer_run[0]:
                self._uri, run.mlflow_outer_run_id = began.outer_run
            run.mlflow = mlflow.intent(self._uri, options.experiment)

    def _add_trace(self) -> None:
        traced, self._traced = self._traced, None
        try:
            if traced:
                samples.add_trace(self.measurement, self.trace_request.path, traced)
        except (ProfkitError, OSError) as error:
            self.untraced = str(error).rstrip(".")

    def conclude(self, status: Status, message: str | None) -> None:
        """The loop is over."""
        self.measurement.status, self.measurement.message = status, message
        self._add_trace()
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
        """Make the one trial anew, from the steps so far."""
        measurement, notes = self.measurement, list(self._remarks)
        if self.untraced:
            notes.append(f"No trace was captured: {self.untraced}.")
        tally = self._timed if self._timed.totals.steps else self._warming
        if self.began and (totals := copy.deepcopy(tally.totals)).steps:
            warming = self._warming.totals
            # A script that is killed never gives its own count of the skipped updates.
            early = max(self.began.warm_up.skipped_updates, warming.skipped)
            warm_up = WarmUp(
                first_step_ms=self.began.warm_up.first_step_ms,
                steps=0 if tally is self._warming else warming.steps + warming.skipped + warming.compiled,
                step_ms=sum(totals.phase_ms.values()) / totals.steps,
                skipped_updates=max(0, max(early + self._timed.totals.skipped, self._updates_skipped) - totals.skipped),
            )
            measurement.trials = [
                Trial(round=0, sitting=0, warm_up=warm_up, memory=self._memory, blocks=tally.blocks(), totals=totals)
            ]
            measurement.samples_per_step = max(1, round(totals.samples / totals.steps)) if totals.samples else None
            samples.count_work(measurement)
            if tally is self._warming:
                notes.append("The loop ended during warm-up, so these are its first steps, which are often slower.")
            if totals.evaluation_ms:
                notes.append(f"Validation between these steps took {duration(totals.evaluation_ms)}, and is left out.")
            size = 0 if measurement.facts.accumulation else measurement.samples_per_step or 0
            if size >= 1.5 * (measurement.config.batch_size or size or 1):
                notes.append(f"A step takes several batches: {size:,} samples on average.")
        self.run.notes = notes

    def _save(self) -> None:
        self.run.results, _ = results_of([self.measurement], self.run.environment["logical_cores"])
        store.keep(self.run)

    def publish(self) -> None:
        with self._claim:
            self._save()
            if self.measurement.status == "ok":
                try:
                    with runner.launchers_for([]) as here:
                        peaks.add_peak(self.measurement, self._asked.env, here)
                except OSError as error:  # The temporary folder may be full.
                    why = f"The device's peak could not be measured: {error.strerror}."
                    self.measurement.unavailable = self.measurement.unavailable | {"mfu": why}
            self._save()
            exporting.export(self.run, self._uri, self._options.experiment)

    def discard(self) -> None:
        self._claim.close()
        shutil.rmtree(store.folder_of(self.run), ignore_errors=True)
        if self._made_runs_dir:
            with suppress(OSError):
                store.folder_of(self.run).parent.rmdir()
