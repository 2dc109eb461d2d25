"""What follows the measuring: explain the traces, write the report, and upload. Each can fail by itself."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from msgspec import Struct

from profiler_kit.analysis.findings.advice import Command
from profiler_kit.analysis.lines import MOST_GIVEN
from profiler_kit.analysis.results import command_of, measurement_of, with_analyses
from profiler_kit.core.errors import Interrupted, ProfkitError
from profiler_kit.core.measurement import Measurement, Observation
from profiler_kit.core.paths import XSPACE_FILE
from profiler_kit.core.result import Run
from profiler_kit.core.secrets import HIDDEN
from profiler_kit.core.shell import run_word
from profiler_kit.core.source import with_source
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow, tensorboard

MAX_RANKS_CONVERTED = 8

log = logging.getLogger(__name__)


class Synced(Struct, kw_only=True):
    id: str
    status: Literal["uploaded", "present", "failed", "running"]
    uri: str | None = None
    message: str | None = None


def export(run: Run, uri: str | None, experiment: str | None) -> None:
    try:
        write_files(run)
        if run.mlflow:
            upload(run, uri, experiment)
    except KeyboardInterrupt:
        raise Interrupted(str(run.folder)) from None
    finally:
        store.keep(run)


def write_files(run: Run) -> None:
    # Imported only now, to keep the parent small while it measures.
    from profiler_kit.reports import page
    from profiler_kit.reports.page.content import page_of

    measurements = list(map(measurement_of, run.results))
    for each in measurements:
        if each.trace:
            log.debug("reading the traces")
            try:
                _analyse(each, Path(each.trace), command_of(each))
            except Exception as error:  # Whatever it is, the timings stand.
                said = str(error) if isinstance(error, ProfkitError | OSError) else f"{type(error).__name__}: {error}"
                each.observations.append(Observation("not_inspected", "analysis", said))
    run.results = with_analyses(run, measurements)
    store.keep(run)
    try:
        store.write_atomically(store.folder_of(run) / store.REPORT_FILE, page.render(page_of(run)).encode())
        tensorboard.write_events(run)
    except Exception as error:
        log.warning("The report or TensorBoard's files could not be written: %s", error)


def _analyse(measurement: Measurement, path: Path, command: Command) -> None:
    from profiler_kit.analysis.trace_files import explained
    from profiler_kit.traces.reading import read_trace
    from profiler_kit.traces.to_xspace import to_xspace

    trace = read_trace(path)
    # An update reads the weights, gradients and state, and writes the weights and state.
    held = measurement.tensor_memory
    update_bytes = 3 * held.gradients_bytes + 2 * held.optimizer_bytes if held else 0
    measurement.analysis = explained(
        trace, f"{measurement.folder}/{path.name}", command, measurement.peak, update_bytes
    )
    if measurement.sampled:
        measurement.sampled = with_source(measurement.sampled, measurement.analysis.lines[:MOST_GIVEN])
    if not (path.parent / XSPACE_FILE).exists():  # TensorFlow's own says more than a conversion could.
        tensorboard.write_profile(path.parent, "host", to_xspace(trace, "host"))
    for rank in measurement.ranks[1:MAX_RANKS_CONVERTED]:
        if rank.trace:
            host = f"rank{rank.rank}"
            tensorboard.write_profile(path.parent, host, to_xspace(read_trace(Path(rank.trace)), host))


def upload(run: Run, uri: str | None, experiment: str | None) -> None:
    log.debug("logging to MLflow")
    with mlflow.Tracker(uri) as tracker:
        try:
            tracker.upload(run, experiment)
        except mlflow.TrackingError as error:
            later = f"`profkit sync {run_word(str(run.folder))}` uploads it later."
            log.warning("The run is not in MLflow (%s): %s %s", tracker.shown, error, later)


def destination(run: Run, given: str | None) -> str:
    """The store that is named now, or else the one that the run was meant for."""
    if mlflow.chosen_uri(given) or run.mlflow is None:
        return mlflow.tracking_uri(given)
    if HIDDEN in run.mlflow.uri:
        raise ProfkitError(f"The login for {run.mlflow.uri} was not stored.", "Give --tracking-uri.")
    return str(mlflow.uri_of(run))


def sync(files: list[Path], uri: str | None, experiment: str | None, *, named: bool) -> list[Synced]:
    """A store that fails is tried once, however many runs are meant for it."""
    trackers: dict[str, mlflow.Tracker] = {}
    broken: dict[str, str] = {}
    outcomes = []
    with ExitStack() as stack:
        for file in files:
            outcome = Synced(id=file.parent.name, status="failed")
            try:
                with store.claimed(file.parent):
                    run = store.read(file)
                    if run.mlflow is None and not named:
                        continue
                    log.debug("syncing %s", run.id)
                    where = destination(run, uri)
                    if where not in trackers:
                        trackers[where] = stack.enter_context(mlflow.Tracker(where))
                    outcome.uri, outcome.message = trackers[where].shown, broken.get(where)
                    if where not in broken:
                        outcome.status = "uploaded" if _sync(run, trackers[where], experiment) else "present"
            except store.InUse:
                outcome.status = "running"
            except ProfkitError as error:
                outcome.message = str(error)
                if isinstance(error, mlflow.TrackingError) and error.store_failed:
                    broken[where] = str(error)
            outcomes.append(outcome)
    return outcomes


def _sync(run: Run, tracker: mlflow.Tracker, experiment: str | None) -> bool:
    if not (store.folder_of(run) / store.REPORT_FILE).exists():
        write_files(run)
    before = run.mlflow
    try:
        return tracker.upload(run, experiment or (before.experiment if before else None))
    finally:
        if run.mlflow != before:
            store.keep(run)
