"""The commands as functions."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from profiler_kit import store, values
from profiler_kit.analysis.stored import compare_runs
from profiler_kit.analysis.why import explain_comparisons
from profiler_kit.errors import Interrupted, ProfkitError
from profiler_kit.explanations import Analysis
from profiler_kit.finding import Finding
from profiler_kit.options import Keeping
from profiler_kit.records import Result, Run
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
    from profiler_kit.reports import page
    from profiler_kit.reports.page.content import page_of

    for result in run.results:
        if result.trace:
            log.debug("reading the traces")
            try:
                _explain(result, Path(result.trace))
            except (ProfkitError, OSError, ImportError) as error:
                result.findings.append(Finding("not_inspected", f"The trace could not be used: {error}"))
    explain_comparisons(run.results)
    runner.save(run)
    try:
        store.write_atomically(store.folder_of(run) / store.REPORT_FILE, page.render(page_of(run)).encode())
        tensorboard.write_events(run)
    except (OSError, ImportError) as error:
        log.warning("The report or TensorBoard's files could not be written: %s", error)
    if keeping.mlflow:
        log.debug("logging to MLflow")
        mlflow.upload(run, keeping.tracking_uri, keeping.experiment)
        if run.mlflow and run.mlflow.error:
            log.warning("The run is saved, but not in MLflow (%s): %s", run.mlflow.uri, run.mlflow.error)


def _explain(result: Result, path: Path) -> None:
    from profiler_kit.traces.explain import explain
    from profiler_kit.traces.reading import read_trace
    from profiler_kit.traces.to_xspace import to_xspace

    trace = read_trace(path)
    result.analysis = explain(trace, f"{result.folder}/{path.name}")
    known = {finding.code for finding in result.findings}
    result.findings += [finding for finding in result.analysis.findings if finding.code not in known]
    if not (path.parent / store.XSPACE_FILE).exists():  # TensorFlow's own says more than a conversion could.
        tensorboard.write_profile(path.parent, to_xspace(trace, "host"))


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
    compared = compare_runs(loaded, values.percentage(tolerance, "--tolerance"), limit)
    explain_comparisons(compared.results)
    return compared


def analyze(*traces: PathLike | Sequence[PathLike], against: PathLike | None = None) -> Analysis:
    """Explain Chrome JSON or XSpace traces, or folders of them. `against` adds what changed from that trace."""
    from profiler_kit.traces.files import analyze_paths

    paths = [path for entry in traces for path in ([entry] if isinstance(entry, str | os.PathLike) else entry)]
    return analyze_paths(paths, against)


def notebook_view(subject: Run | Analysis) -> str:
    from profiler_kit.reports import page
    from profiler_kit.reports.page.content import page_of

    return page.embed(page_of(subject))
