"""Find runs, in the runs folder and in the tracking store that the user names."""

import logging
import os
import re
import shutil
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Self

from profiler_kit.core import listing, values
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.listing import Entry, History
from profiler_kit.core.result import Run
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow

FETCHED = "fetched"
_FIELDS = ("user", "host", "device", "commit", "name", "models")

log = logging.getLogger(__name__)


class Finder(ExitStack):
    def __init__(self, runs_dir: str | os.PathLike[str], uri: str | None, experiment: str | None = None) -> None:
        super().__init__()
        self._folder, self._uri, self._experiment = Path(runs_dir).expanduser(), mlflow.chosen_uri(uri), experiment

    def __enter__(self) -> Self:
        return self

    @cached_property
    def _tracker(self) -> mlflow.Tracker:
        return self.enter_context(mlflow.Tracker(self._uri))

    @cached_property
    def _remote(self) -> list[Entry]:
        try:
            return self._tracker.entries(self._experiment) if self._uri else []
        except mlflow.TrackingError as error:
            raise ProfkitError(f"Cannot read {self._tracker.shown}: {error}") from None

    def entries(self, where: dict[str, str], *, local: bool = False) -> list[Entry]:
        """The runs here and in the store, newest first. If the store fails, only those here."""
        found = {entry.id: entry for entry in store.entries(self._folder)}
        try:
            for entry in () if local else self._remote:
                found.setdefault(entry.id, entry).mlflow_run_id = entry.mlflow_run_id
        except ProfkitError as error:
            if not found:
                raise
            log.warning("%s Only the runs in %s are shown.", error, self._folder)
        chosen = [entry for entry in found.values() if all(_matches(entry, *item) for item in where.items())]
        return sorted(chosen, key=lambda entry: entry.created_utc, reverse=True)

    def run(self, reference: str | os.PathLike[str] | None, *, with_files: bool = False) -> Run:
        """A stored run wins. `with_files` puts one from the tracking store into a folder, with its traces."""
        latest = reference is None or reference == "latest"
        if found := store.find(reference, self._folder):
            return found
        text = str(reference)
        if re.fullmatch(r"[0-9a-f]{32}", text):
            return self._fetch(text, with_files)
        remote = sorted(self._remote, key=lambda entry: entry.created_utc, reverse=True)
        matches = {entry.id: entry for entry in remote if text and entry.id.startswith(text)}
        if len(matches) > 1 and text not in matches:
            raise store.ambiguous(text, list(matches))
        named = (entry for entry in remote if latest or entry.name == text)
        if entry := matches.get(text) or next(iter(matches.values()), None) or next(named, None):
            return self._fetch(str(entry.mlflow_run_id), with_files)
        raise store.not_found(None if latest else text, self._folder, [entry.id for entry in remote])

    def traces(self, given: str | os.PathLike[str]) -> Path:
        """The path itself, unless it is none and could name a run."""
        path = Path(given).expanduser()
        if path.exists() or path.suffix or os.sep in str(given):
            return path
        return store.folder_of(self.run(given, with_files=True))

    def _fetch(self, run_id: str, with_files: bool) -> Run:
        folder = self._folder / FETCHED / run_id if with_files else None
        try:
            if folder:
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(parents=True)
            return self._tracker.fetch(run_id, folder and folder.absolute())
        except mlflow.TrackingError as error:
            raise ProfkitError(f"Cannot get run {run_id} from {self._tracker.shown}: {error}") from None
        except OSError as error:
            raise ProfkitError(f"Cannot create {folder}: {error.strerror}.", "Choose another --runs-dir.") from None

    def history(self, reference: str | os.PathLike[str] | None, number: int | None, where: dict[str, str]) -> History:
        """Of config `number` in that run, or in the latest run that passes `where`."""
        from profiler_kit.analysis.shifts import find_shifts
        from profiler_kit.reports.side_by_side import heading

        entries = self.entries(where)
        if reference is None:
            if not (measured := [entry for entry in entries if entry.measured]):
                raise ProfkitError("No run has measured anything that fits.", "`profkit list` shows the runs.")
            reference = measured[0].id
        run = self.run(reference)
        if number and number > len(run.results):
            raise ProfkitError(
                f"Run {run.id} has {len(run.results)} config(s).", f"Give --config 1 to {len(run.results)}."
            )
        result = run.results[number - 1] if number else next((r for r in run.results if r.status == "ok"), None)
        if result is None or not (own := listing.point_of(run, result)):
            raise ProfkitError(f"That config of run {run.id} was not measured.", "Name another run, or --config.")
        found = [each for entry in entries for each in entry.sightings if each.series == own.series]
        if remote_only := {entry.id for entry in entries if not entry.stored}:
            found += [
                each for each in self._tracker.sightings(own.series, self._experiment) if each.run_id in remote_only
            ]
        found = [each for each in found if None in (own.project, each.project) or each.project == own.project]
        # A config that a run measured twice is still one run.
        sightings = sorted({each.run_id: each for each in [own, *found]}.values(), key=lambda each: each.created_utc)
        hardware = f"{result.device_name} ({run.environment.get('cores')} CPU cores)"
        return History(
            label=heading([result]).text, hardware=hardware, sightings=sightings, shifts=find_shifts(sightings)
        )


def _matches(entry: Entry, key: str, wanted: str) -> bool:
    field = values.match({"model": "models"}.get(key, key), _FIELDS)
    if field is None or entry.tags.get(key) == wanted:
        return entry.tags.get(key) == wanted
    have = getattr(entry, field) or ""
    if field == "models":
        return values.match(wanted, have.split(", ")) is not None
    if field == "device":
        return wanted.casefold() in have.casefold()
    return bool(have.startswith(wanted) if field == "commit" else have == wanted)
