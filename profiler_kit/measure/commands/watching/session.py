"""A watched run, from its first message until it is stored and uploaded. It merges the processes that are its ranks."""

import logging
import os
import shutil
import sys
import time
from collections.abc import Hashable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.analysis.results import results_of
from profiler_kit.core import launch_env, messages as m, nvml
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.lines import Stall
from profiler_kit.core.measurement import (
    Code,
    Measurement,
    Status,
)
from profiler_kit.core.options import going_to, read_options
from profiler_kit.core.provenance import code_at
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure.commands import runner
from profiler_kit.measure.commands.watching.merged_ranks import merged
from profiler_kit.measure.commands.watching.recording import Recording
from profiler_kit.measure.request.study import RunOptions, axes_of, check_for_script
from profiler_kit.measure.schedule import peaks
from profiler_kit.measure.workers import host
from profiler_kit.storage import store
from profiler_kit.tracking import export, mlflow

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
        self.measurement = self._blank = Measurement(
            config=config, label=label, plan=plan, code=code, folder=store.folder_name(0, label)
        )
        run.name, run.tags, run.scope = options.name, options.tag, SCOPE
        run.environment, run.watched, run.interrupted = host.environment(), True, True
        with suppress(OSError):  # The training goes on without our disk, and the first save says so.
            (folder := store.folder_of(run) / self.measurement.folder).mkdir()
        self.trace_request = m.Trace(str(folder / store.TRACE_FILE), plan.trace_steps, plan.with_stack, None)
        self.failure: m.Failed | None = None
        self.has_stopped = False
        """Whether a fault of ours has ended the measuring, so that no more steps will come."""

        self.started_at: float | None = None
        self.ended_at: float | None = None
        """When the user's command or loop began and ended, by `perf_counter`."""

        self.shells_ended = False
        self.stalls: list[Stall] = []
        self._ranks: dict[Hashable, Recording] = {}
        self._left_out: dict[Hashable, m.Joined] = {}
        self._no_step = m.NoStep(launch_env.NO_FRAMEWORK, 0)
        self._remarks: dict[str, None] = {}
        self._warned: set[str] = set()
        self._save_at = time.monotonic()
        # Only where the loop's process is still to start, and alone: else its own use would pass for another's.
        self.cards: dict[str, nvml.CardState] = {}

    @property
    def first(self) -> Recording | None:
        """The lowest rank that has taken a step."""
        return min(self._ranks.values(), key=lambda each: each.joined.rank, default=None)

    @property
    def is_training(self) -> bool:
        return not all(each.has_ended for each in list(self._ranks.values()))

    @property
    def ranks_by_pid(self) -> dict[int, int]:
        return {each.joined.pid: each.joined.rank for each in self._ranks.values() if not each.has_ended}

    def measures(self, process: Hashable) -> bool:
        return process in self._ranks

    def leaves_out(self, process: Hashable) -> bool:
        return process in self._left_out

    def receive(self, message: m.Message | None, process: Hashable = None) -> None:
        """None says that the process has ended."""
        recording = self._ranks.get(process)
        match message := self._secrets.hide_in(message):
            case m.Joined():
                self._join(message, process)
            case m.Restart():
                if self._ranks.pop(process, None) and recording:
                    recording.stop_sampling()
                self._left_out.pop(process, None)
            case m.ShellsEnded():
                self.shells_ended = True
            case _ if process in self._left_out:
                pass
            case m.Remark():
                self._remarks[message.text] = None
            case m.Warn():
                self._warn(message.text)
            case m.Stopped():
                self.has_stopped, self._remarks[message.reason] = True, None
                self._warn(f"{message.reason.rstrip('.')}. The training goes on.")
            case m.Failed():
                self.failure = self.failure or message
            case m.NoStep():
                self._no_step = max(self._no_step, message, key=lambda each: each.progress)
            case None if recording:
                recording.end()
            case m.Message() if recording:
                self._record(recording, message)

    def note_unhooked(self, why: str) -> None:
        self._no_step = m.NoStep(why, sys.maxsize)
        self._warn(why)

    def _warn(self, text: str) -> None:
        """Once, however many ranks say it."""
        if text not in self._warned:
            self._warned.add(text)
            log.warning("%s", text)

    def _join(self, joined: m.Joined, process: Hashable) -> None:
        """The command's first training is the one measured. It replaces inference, and a try of a few steps."""
        known = self._ranks.values()
        was_a_try = all(each.has_ended and not each.has_timed_steps for each in known) and any(
            each.joined.rank == joined.rank for each in known
        )
        if was_a_try or (all(each.joined.inference for each in known) and not joined.inference):
            self._left_out |= {key: each.joined for key, each in self._ranks.items()}
            for each in known:
                each.stop_sampling()
            self._ranks = {}
        others = [each.joined for each in self._ranks.values()]
        job = joined.world_size, joined.inference
        if any(other.rank == joined.rank or (other.world_size, other.inference) != job for other in others):
            self._left_out[process] = joined
            return
        self._ranks[process] = recording = Recording(joined, self._blank, self.trace_request.path, self.cards)
        if joined.file and not self._blank.code and recording is self.first:
            recording.measurement.code = code_at(Path(joined.file))

    def _record(self, recording: Recording, message: m.Message) -> None:
        recording.receive(message)
        if isinstance(message, m.Started):
            self._begin(message)
        elif all(each.has_timed_steps for each in self._ranks.values()) and time.monotonic() >= self._save_at:
            self._save_at = time.monotonic() + SAVE_EVERY_S
            self._update()
            self._save()

    def _begin(self, started: m.Started) -> None:
        run, options = self.run, self._options
        for each in started.observations:
            self._warn(each.reason)  # Now, since the training may go on for days.
        run.environment |= started.versions
        self._remarks |= dict.fromkeys(started.remarks)
        if options.mlflow:
            if started.outer_run and mlflow.tracking_uri(self._uri or started.outer_run[0]) == started.outer_run[0]:
                self._uri, run.mlflow_outer_run_id = started.outer_run
            run.mlflow = mlflow.intent(self._uri, options.experiment)

    def conclude(self, status: Status, message: str | None) -> None:
        """The loop is over."""
        for recording in self._ranks.values():
            recording.stop_sampling()
            recording.add_trace()
        for folder in Path(self.trace_request.path).parent.glob("process-*"):
            shutil.rmtree(folder, ignore_errors=True)
        self._update(exited_cleanly=status == "ok")
        if len(self._ranks) == 1 and (trace := self.measurement.trace):  # Alone, any rank's has the plain name.
            os.replace(trace, self.trace_request.path)
            self.measurement.trace = self.trace_request.path
        self.measurement.status, self.measurement.message = status, message
        self.run.interrupted = status == "interrupted"

    def note_other_ranks(self) -> None:
        if (first := self.first) and (count := len(self._ranks)) < (world_size := first.joined.world_size):
            said = f"This is one of {world_size} ranks, and the throughput is its own. " if count == 1 else ""
            self.run.notes.append(f"{said}`torchrun ... -m profiler_kit watch SCRIPT` gives all ranks in one run.")

    def why_unmeasured(self) -> str:
        if not (first := self.first):
            # A command that failed at once has said why itself.
            is_clear = self.has_stopped or (self.measurement.failed and not self._no_step.progress)
            why = [] if is_clear else [self._no_step.reason]
            return " ".join(["No training step was seen.", *self._remarks, *why])
        only_one = "Only one step was seen, and a first step says little. Let it take more."
        return first.why_no_step_counts() or " ".join(self._remarks) or only_one

    def _update(self, *, exited_cleanly: bool = False) -> None:
        """Make the measurement anew, from the steps so far."""
        recordings = sorted(self._ranks.values(), key=lambda each: each.joined.rank)
        notes = [*self._remarks, *next(iter([each.update() for each in recordings]), [])]
        if recordings and self.started_at is not None:
            ended_at = self.ended_at or time.perf_counter()
            recordings[0].add_wall_time(self.started_at, ended_at, exited_cleanly=exited_cleanly)
        self.measurement = recordings[0].measurement if recordings else self._blank
        if len(recordings) > 1:
            here = self.run.environment["host"]
            everyone = [m.Finished(each.joined.rank, here, each.measurement, each.untraced) for each in recordings]
            self.measurement, more = merged(everyone, recordings[0].joined.world_size)
            notes += more
        if recordings and (
            others := [x for x in self._left_out.values() if x.inference <= recordings[0].joined.inference]
        ):
            files = ", ".join(dict.fromkeys(os.path.basename(each.file or "Python") for each in others))
            notes.append(f"Only one training is measured. {len(others)} other process(es) took steps too: {files}.")
        self.run.notes, self.measurement.stalls = notes, list(self.stalls)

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
            export.export(self.run, self._uri, self._options.experiment)

    def discard(self) -> None:
        self._claim.close()
        shutil.rmtree(store.folder_of(self.run), ignore_errors=True)
        if self._made_runs_dir:
            with suppress(OSError):
                store.folder_of(self.run).parent.rmdir()
