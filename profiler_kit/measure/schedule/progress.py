"""Keep a run's results up to date and stored while it is measured."""

import time

from profiler_kit.analysis.results import results_of
from profiler_kit.core.result import Run
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.storage import store

CHEAP_S = 0.05
SHARE = 0.02
"""Of a large run's time, how much may go to saving it."""


class Progress:
    def __init__(self, run: Run) -> None:
        self.run = run
        self._due_at = 0.0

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
