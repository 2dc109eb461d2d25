"""A whole run: plan it, measure each group, and keep it stored throughout."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from profiler_kit import store
from profiler_kit.config import MIN_ROUNDS, labels
from profiler_kit.errors import Interrupted, ProfkitError
from profiler_kit.finding import Finding
from profiler_kit.records import Result, Run, Upload
from profiler_kit.running import max_batch, neighbours, resuming
from profiler_kit.running.configs import Planner, packages_needed
from profiler_kit.running.jobs import Job
from profiler_kit.running.processes import Launchers
from profiler_kit.running.rounds import Rounds
from profiler_kit.studies import Request

_UNSAVED = "The run could not be saved"

log = logging.getLogger(__name__)


@contextmanager
def launchers_for(packages: list[str]) -> Iterator[Launchers]:
    if sys.platform == "win32":
        raise ProfkitError("profkit measures on Linux and macOS.", "On Windows, run it under WSL.")
    with (
        tempfile.TemporaryDirectory(prefix="profkit-", ignore_cleanup_errors=True) as scratch,
        closing(Launchers(Path(scratch), packages)) as launchers,
    ):
        yield launchers


def rehearse(request: Request) -> Run:
    """The configs that a run would measure. Nothing is built or stored."""
    with launchers_for(packages_needed(request.studies)) as launchers:
        planner = Planner(launchers)
        groups = [group for study in request.studies for group in planner.groups(study)]
    run = Run(id="dry-run", created_utc="", environment=planner.environment, results=_enrol(groups))
    run.notes.append(_expectation(groups))
    if any(job.find_max_batch for group in groups for job in group):
        run.notes.append("For --batch-size max, the size shown is where the search starts.")
    return run


def measure(request: Request, held: ExitStack, before_timing: Callable[[], Upload | None]) -> Run:
    """The run stays claimed until `held` closes. `before_timing` says where it is meant to be uploaded."""
    with launchers_for(packages_needed(request.studies)) as launchers:
        log.debug("starting the framework")
        planner = Planner(launchers)
        groups = [group for study in request.studies for group in planner.groups(study)]
        destination = before_timing()
        for job in (job for group in groups for job in group):
            if job.find_max_batch and not job.failed:
                max_batch.settle(job, launchers)

        run = store.create(request.keeping.runs_dir)
        held.enter_context(store.claimed(store.folder_of(run)))
        run.name, run.tags, run.mlflow = request.keeping.name, request.keeping.tag, destination
        run.environment, run.results = planner.environment, _enrol(groups)
        try:
            _measure_groups(run, groups, launchers)
        except ProfkitError:
            shutil.rmtree(store.folder_of(run), ignore_errors=True)  # Bad usage, met before anything was timed.
            raise
    return run


def resume(run: Run) -> None:
    with launchers_for([]) as launchers:
        log.debug("starting the framework")
        if groups := resuming.unfinished(run, launchers):
            (store.folder_of(run) / store.REPORT_FILE).unlink(missing_ok=True)
            _measure_groups(run, groups, launchers)
    run.interrupted = False


def _measure_groups(run: Run, groups: list[list[Job]], launchers: Launchers) -> None:
    run.interrupted = True  # Until the end, so that a run that is killed says so.
    log.info("%s", _expectation(groups))
    try:
        save(run)
        with neighbours.announced() as others:
            if others.seen():
                log.warning("Another profkit run is measuring on this machine. Each may slow the other.")
            for number, group in enumerate(groups, 1):
                if len(groups) > 1:
                    log.info("[%d/%d] %s", number, len(groups), group[-1].config.model)
                for job in group:
                    _open_log(job, store.folder_of(run))
                try:
                    Rounds(run, group, launchers, lambda: save(run), others).measure()
                finally:
                    for job in group:
                        _scrub_log(job)
    except KeyboardInterrupt:
        save(run)
        raise Interrupted(str(run.folder)) from None
    run.interrupted = False
    save(run)


def _open_log(job: Job, folder: Path) -> None:
    path = folder / job.result.folder / store.LOG_FILE
    with suppress(OSError):  # On a full disk the worker logs to the scratch folder.
        path.parent.mkdir(exist_ok=True)
        with path.open("a") as file:
            file.write(job.result.traceback or "")
        job.log = path


def save(run: Run) -> None:
    """A full disk must not end a run whose results can still be printed."""
    warned = is_unsaved(run)
    run.notes = [note for note in run.notes if not note.startswith(_UNSAVED)]
    try:
        store.save(run)
    except OSError as error:
        run.notes.append(f"{_UNSAVED} in {run.folder}: {error.strerror}.")
        if not warned:
            log.warning("%s", run.notes[-1])


def is_unsaved(run: Run) -> bool:
    return any(note.startswith(_UNSAVED) for note in run.notes)


def _enrol(groups: list[list[Job]]) -> list[Result]:
    jobs = [job for group in groups for job in group]
    names = labels([job.result.config for job in jobs], [job.result.study for job in jobs])
    for index, (job, label) in enumerate(zip(jobs, names, strict=True)):
        job.index, job.result.label, job.result.folder = index, label, store.folder_name(index, label)
        asked = job.config.env.get("OMP_NUM_THREADS")
        if asked and asked != str(job.config.threads):
            message = f"OMP_NUM_THREADS={asked} changed nothing: --threads {job.config.threads} overrides it."
            job.result.observed.append(Finding("setting_had_no_effect", message))
    for group in groups:
        for job in group[1:]:
            job.result.baseline = group[0].index
    return [job.result for job in jobs]


def _expectation(groups: list[list[Job]]) -> str:
    jobs = [job for group in groups for job in group]
    text = f"{len(jobs)} configs" if len(jobs) > 1 else "1 config"
    if compared := [group[0].plan for group in groups if len(group) > 1]:
        plan = compared[0]
        text += f" in {plan.rounds or MIN_ROUNDS}{'' if plan.rounds or plan.steps else ' or more'} round"
        text += "s" * (plan.rounds != 1)
    seconds = sum(job.plan.time_s for job in jobs if not job.plan.steps)
    timed = [f"about {seconds:g} s" if seconds < 120 else f"about {seconds / 60:.0f} min"] if seconds else []
    if steps := sum(job.plan.steps or 0 for job in jobs):
        timed.append(f"{steps} steps{' in each' * bool(compared)}")
    compiling = " and compiling" if any(job.config.compile != "off" for job in jobs) else ""
    return f"{text}: {' and '.join(timed)} to time, plus warm-up{compiling}."


def _scrub_log(job: Job) -> None:
    if job.log and job.config != job.result.config and job.log.exists():
        with suppress(OSError):
            job.log.write_text(job.scrub(job.log.read_text(errors="replace")))
