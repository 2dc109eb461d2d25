"""Keep a run's results up to date and stored while it is measured, and show how far it is."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from profiler_kit.analysis.results import results_of
from profiler_kit.core.result import Run
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.neighbours import Neighbours
from profiler_kit.measure.workers.sites import Sites
from profiler_kit.storage import store

CHEAP_S = 0.05
SHARE = 0.02
"""Of a large run's time, how much may go to saving it."""

log = logging.getLogger(__name__)


class Progress:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.standing: Callable[[], str] = str
        """What the status line starts with."""

        self._due_at = 0.0

    def show_stage(self, round_: int | None, text: str, done: float | None = None) -> None:
        """`round_` is None where there is only one. `done` is the share of the timing that is over."""
        stage = text if round_ is None else f"round {round_ + 1}: {text}"
        facts = {"stage": stage, "later_round": bool(round_), "timing": done is not None}
        log.debug("%s%s", self.standing(), stage if done is None else f"{stage}, {min(1, done):.0%}", extra=facts)

    def note(self, text: str) -> None:
        if text not in self.run.notes:
            self.run.notes.append(text)

    def update(self, group: list[Job]) -> None:
        run, start, end = self.run, group[0].index, group[-1].index + 1
        run.results[start:end], best = results_of(
            [job.measurement for job in group], run.environment["logical_cores"], start
        )
        run.best = [other for other in run.best if not start <= other.baseline < end] + ([best] if best else [])

    def save(self, group: list[Job] | None = None) -> None:
        """Each save writes the whole run, so a large run is saved less often than it is asked to be."""
        if (started := time.monotonic()) < self._due_at:
            return
        computing = time.process_time()
        if group:
            self.update(group)
        store.keep(self.run)
        if (cost_s := time.process_time() - computing) > CHEAP_S:
            self._due_at = started + cost_s / SHARE


class Measuring(NamedTuple):
    """What all the rounds of a run share."""

    sites: Sites
    progress: Progress
    sittings: Iterator[int]
    neighbours: Neighbours | None

    def open_log(self, job: Job) -> None:
        path = store.folder_of(self.progress.run) / job.measurement.folder / store.LOG_FILE
        with suppress(OSError):  # On a full disk the worker logs to the scratch folder.
            path.parent.mkdir(exist_ok=True)
            if not path.exists():  # It may have failed before its first trial.
                path.write_text(job.measurement.traceback or "")
            job.log = path
