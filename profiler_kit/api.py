"""The commands as functions."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from profiler_kit import store, values
from profiler_kit.analysis.stored import compare_runs
from profiler_kit.errors import Interrupted, ProfkitError
from profiler_kit.options import Keeping
from profiler_kit.records import Finding, Run
from profiler_kit.running import runner
from profiler_kit.studies import Request, read_request
from profiler_kit.tracking import mlflow, tensorboard

PathLike = str | os.PathLike[str]
Model = str | Callable[..., Any]

log = logging.getLogger(__name__)


def run(
    model: Model | Sequence[Model] | None = None,
    *,
    config: PathLike | None = None,
    study: str | list[str] | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Run:
    """Measure one config, or many side by side, and store the run.

    The options are those of `profkit run`, with `_` for `-`. An axis takes a value or a list, and `arg`,
    `set`, `env` and `tag` take a dict: `run("gpt", precision=["fp32", "bf16"], arg={"depth": [2, 4]})`.
    `model` may be a function, even one defined in a notebook.

    Bad input raises ProfkitError. A config that fails is a result with a `status` other than "ok".
    Progress goes to the `profiler_kit` logger.
    """
    if printing := sorted({"format", "output"} & options.keys()):
        raise ProfkitError(
            f"`{printing[0]}` belongs to the command line.", "Read the returned Run, or use `profkit show`."
        )
    return execute(read_request({"model": model, **options}, config, study), dry_run=dry_run)


def execute(request: Request, *, dry_run: bool = False) -> Run:
    if dry_run:
        return runner.rehearse(request)
    if request.keeping.mlflow:
        mlflow.require()
    measured = runner.measure(request)
    try:
        _export(measured, request.keeping)
    except KeyboardInterrupt:
        raise Interrupted(str(measured.folder)) from None
    finally:
        runner.save(measured)
    return measured


def _export(run: Run, keeping: Keeping) -> None:
    # Imported only now, to keep the parent small while it measures.
    from profiler_kit.traces.chrome import read_slices
    from profiler_kit.traces.operators import operators
    from profiler_kit.traces.to_xspace import to_xspace

    for result in run.results:
        if result.trace:
            log.debug("reading the trace of %s", result.label)
            try:
                slices = read_slices(Path(result.trace))
                result.operators = operators(slices)
                tensorboard.write_profile(Path(result.trace).parent, to_xspace(slices, "host"))
            except (ProfkitError, OSError, ImportError) as error:
                result.findings.append(Finding("not_inspected", f"The trace could not be used: {error}"))
    runner.save(run)
    try:
        tensorboard.write_events(run)
    except (OSError, ImportError) as error:
        log.warning("Nothing was written for TensorBoard: %s", error)
    if keeping.mlflow:
        log.debug("logging to MLflow")
        mlflow.upload(run, keeping.tracking_uri, keeping.experiment)
        if run.mlflow and run.mlflow.error:
            log.warning("The run is saved, but not in MLflow (%s): %s", run.mlflow.uri, run.mlflow.error)


def load_run(
    run: PathLike | None = None, *, runs_dir: PathLike = "profkit-runs", tracking_uri: str | None = None
) -> Run:
    """Open a stored run by its id, a unique prefix, its name, its path or an MLflow run id. None is the latest."""
    folder = Path(runs_dir).expanduser()
    if found := store.find(run, folder):
        return found
    if re.fullmatch(r"[0-9a-f]{32}", str(run)):
        return mlflow.fetch(str(run), tracking_uri)
    raise store.not_found(run, folder)


def compare(
    *runs: PathLike | Run | Sequence[PathLike | Run],
    tolerance: str | float = "2%",
    fail_slower: str | float | None = None,
    runs_dir: PathLike = "profkit-runs",
    tracking_uri: str | None = None,
) -> Run:
    """Compare stored runs with the first. The result is a Run that holds all their results, and is not stored."""
    given = [item for entry in runs for item in ([entry] if isinstance(entry, str | os.PathLike | Run) else entry)]
    if len(given) < 2:
        raise ProfkitError("It takes two runs to compare.", "`profkit list` shows the stored runs.")
    limit = None if fail_slower is None else values.percentage(fail_slower, "--fail-slower")
    loaded = [
        item if isinstance(item, Run) else load_run(item, runs_dir=runs_dir, tracking_uri=tracking_uri)
        for item in given
    ]
    return compare_runs(loaded, values.percentage(tolerance, "--tolerance"), limit)
