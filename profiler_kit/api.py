"""The commands as functions. Each imports what only it needs, so that reading a run or a trace starts quickly."""

import logging
import os
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from profiler_kit.analysis.across_runs import compare_runs
from profiler_kit.core.errors import Interrupted, ProfkitError
from profiler_kit.core.explanations import Analysis
from profiler_kit.core.listing import Entry, History
from profiler_kit.core.memory import Predictions
from profiler_kit.core.options import going_to, read_option
from profiler_kit.core.peaks import Peak
from profiler_kit.core.result import Run, Upload
from profiler_kit.measure.request.studies import Request, read_prediction, read_request, read_search
from profiler_kit.measure.request.study import RunOptions, ScriptCall
from profiler_kit.reports import notebook
from profiler_kit.storage import store
from profiler_kit.tracking import export, mlflow
from profiler_kit.tracking.finder import Finder

if TYPE_CHECKING:
    from profiler_kit.tracking.viewers import Viewers

PathLike = str | os.PathLike[str]
Model = str | Callable[..., Any]

log = logging.getLogger(__name__)
notebook.register()


def run(
    model: Model | Sequence[Model] | None = None,
    *,
    script: PathLike | None = None,
    arguments: str | Sequence[object] = (),
    module: bool = False,
    config: PathLike | None = None,
    study: str | list[str] | None = None,
    dry_run: bool = False,
    **options: Any,
) -> Run:
    """Measure one config, or many side by side, and store the run.

    The options are those of `profkit run`, with `_` for `-`. An axis takes a value or a list, and `arg`,
    `set`, `env` and `tag` take a dict: `run("gpt", precision=["fp32", "bf16"], arg={"depth": [2, 4]})`.
    `model` may be a function, even one defined in a notebook. In its place, `script` is a training script that
    gets `arguments`, or with `module` a module: `run(script="train.py", arguments=["--lr", 0.1], workers=[0, 4])`.

    Bad input raises ProfkitError. A config that fails is a result with a `status` other than "ok".
    Progress goes to the `profiler_kit` logger.
    """
    given, call = _subject(model, script, arguments, module, options)
    return execute(read_request(given, config, study, call), dry_run=dry_run)


def tune(
    model: Model | None = None,
    *,
    script: PathLike | None = None,
    arguments: str | Sequence[object] = (),
    module: bool = False,
    exact: bool = False,
    **options: Any,
) -> Run:
    """Find the fastest correct settings for a model or a script, prove the gain, and store the run.

    The options are those of `profkit tune`, given as for `run`. `time` is for the whole search.
    `results[0]` is the baseline. `results[1]` is the winner, and is absent where nothing was shown to be faster.
    `search` has every other config that was tried.
    """
    given, call = _subject(model, script, arguments, module, options)
    exact = read_option("tune", "exact", exact)
    return search(read_search(given, call, exact=exact), exact=exact)


def memory(
    model: Model | Sequence[Model] | None = None, *, fit: str | int | None = None, **options: Any
) -> Predictions:
    """Predict each config's memory, without the device or the memory. Nothing is timed or stored.

    The model and the axes are given as for `run`. With `fit`, such as "80GB", each result has its `largest_batch`.
    """
    from profiler_kit.measure.commands import runner

    _refuse_printing(options)
    return runner.predict(read_prediction({"model": model, **options}), read_option("memory", "fit", fit))


def _subject(
    model: object, script: PathLike | None, arguments: str | Sequence[object], module: bool, options: Mapping[str, Any]
) -> tuple[dict[str, Any], ScriptCall | None]:
    _refuse_printing(options)
    if script is None and isinstance(model, str | os.PathLike) and os.fspath(model).endswith(".py"):
        script, model = model, None
    if script is None and (arguments or module):
        raise ProfkitError("`arguments` and `module` are for a script.", 'Add script="train.py".')
    return {"model": model, **options}, None if script is None else _script_call(script, arguments, module)


def _script_call(script: PathLike, arguments: str | Sequence[object], module: bool) -> ScriptCall:
    if not isinstance(script, str | os.PathLike) or not isinstance(arguments, Sequence):
        raise ProfkitError("A script is given as a path and a list.", 'Write it like "train.py", ["--lr", 0.1].')
    try:
        # A whole command, as in script="torchrun train.py".
        is_line = isinstance(script, str) and " " in script and not os.path.exists(script)
        target, *first = (shlex.split(str(script)) if is_line else []) or [os.fspath(script)]
        words = shlex.split(arguments) if isinstance(arguments, str) else list(map(str, arguments))
    except ValueError as error:
        raise ProfkitError(f"The script's arguments cannot be split: {error}.", "Give them as a list.") from None
    return ScriptCall(target, [*first, *words], module)


def _refuse_printing(options: Mapping[str, Any]) -> None:
    if printing := sorted(going_to("output", options)):
        raise ProfkitError(
            f"`{printing[0]}` belongs to the command line.", "Read the returned Run, or use `profkit show`."
        )


def execute(request: Request, *, dry_run: bool = False) -> Run:
    from profiler_kit.measure.commands import runner

    return runner.dry_run(request) if dry_run else _stored_and_exported(request)


def search(request: Request, *, exact: bool) -> Run:
    from profiler_kit.measure.commands.tuning import Tuner

    tuner = Tuner.of_request(request, exact=exact)
    return _stored_and_exported(request, plan=tuner.plan, work=tuner.work)


def _stored_and_exported(request: Request, **how: Any) -> Run:
    from profiler_kit.measure.commands import runner

    options = request.options
    with ExitStack() as held:
        with _checking(options) as check:
            measured = runner.measure(request, held, check, **how)
        export.export(measured, options.tracking_uri, options.experiment)
    return measured


@contextmanager
def _checking(options: RunOptions) -> Iterator[Callable[[], Upload | None]]:
    """MLflow loads while the framework does, and is gone before anything is timed."""
    if not options.mlflow:
        yield lambda: None
        return
    with ExitStack() as stack:
        tracker = stack.enter_context(mlflow.Tracker(options.tracking_uri))

        def check() -> Upload:
            if problem := tracker.problem(options.experiment):
                log.warning("MLflow (%s): %s The run will be saved, for `profkit sync`.", tracker.shown, problem)
            elif not mlflow.chosen_uri(options.tracking_uri) and any(Path().glob("mlruns/*/meta.yaml")):
                log.warning(
                    "mlruns/ is an old MLflow file store, and is left as it is. Runs go to %s, which `profkit ui` "
                    "opens and a bare `mlflow ui` will not. `mlflow migrate-filestore` can move the old runs.",
                    mlflow.DATABASE,
                )
            stack.close()
            return mlflow.intent(options.tracking_uri, options.experiment)

        yield check


def watch(
    script: PathLike, arguments: str | Sequence[object] = (), *, module: bool = False, **options: Any
) -> Run | None:
    """Run a script as `profkit watch` does, with its options, and store the run.

    A script that fails keeps its figures, and `run.script.exit_code` says how it ended. One that takes no step
    raises ProfkitError. Under `torchrun` itself, only rank 0 gets the run, and the other ranks get None.
    """
    from profiler_kit.measure.commands.watching.script import watch_script

    _refuse_printing(options)
    outcome = watch_script(_script_call(script, arguments, module), options)
    if outcome.problem:
        raise ProfkitError(outcome.problem)
    if outcome.run and outcome.run.interrupted:
        raise Interrupted(str(outcome.run.folder))
    return outcome.run


def resume(run: PathLike, *, runs_dir: PathLike = "profkit-runs", tracking_uri: str | None = None) -> Run:
    """Finish an interrupted run, on the machine and in the folder where it began."""
    from profiler_kit.measure.commands import runner
    from profiler_kit.measure.commands.tuning import Tuner

    folder = _stored(run, runs_dir)
    with store.claimed(folder):
        stored = store.read(folder / store.RUN_FILE)
        uri = experiment = None
        if stored.mlflow:
            uri, experiment = export.destination(stored, tracking_uri), stored.mlflow.experiment
            stored.mlflow.error = mlflow.NOT_YET
        runner.resume(stored, Tuner.of_run(stored).work if stored.tuning else runner.compare_each)
        export.export(stored, uri, experiment)
    return stored


def sync(
    *runs: PathLike, runs_dir: PathLike = "profkit-runs", tracking_uri: str | None = None, experiment: str | None = None
) -> list[export.Synced]:
    """Upload what a tracking store lacks: of these runs, or of all that were not made with `mlflow=False`."""
    files = [_stored(run, runs_dir) / store.RUN_FILE for run in runs] or store.files(Path(runs_dir).expanduser())[::-1]
    return export.sync(files, tracking_uri, experiment, named=bool(runs))


def _stored(run: PathLike, runs_dir: PathLike) -> Path:
    if found := store.find(run, Path(runs_dir).expanduser()):
        return store.folder_of(found)
    raise store.not_found(None if run == "latest" else str(run), Path(runs_dir), [])


def load_run(
    run: PathLike | None = None, *, runs_dir: PathLike = "profkit-runs", tracking_uri: str | None = None
) -> Run:
    """Open a run by its id, a unique prefix, its name, its path or an MLflow run id. None is the latest."""
    with Finder(runs_dir, tracking_uri) as finder:
        return finder.run(run)


def list_runs(
    *,
    where: Mapping[str, str] | Sequence[str] | None = None,
    local: bool = False,
    runs_dir: PathLike = "profkit-runs",
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> list[Entry]:
    """The stored runs and, unless `local`, those of a tracking server, newest first."""
    with Finder(runs_dir, tracking_uri, experiment) as finder:
        return finder.entries(read_option("list", "where", where) or {}, local=local)


def ui(
    run: PathLike | Run | None = None, *, runs_dir: PathLike = "profkit-runs", tracking_uri: str | None = None
) -> "Viewers":
    """Serve a run in MLflow and TensorBoard, on loopback, until the viewers are closed or Python ends."""
    from profiler_kit.tracking.viewers import start_viewers

    with Finder(runs_dir, tracking_uri) as finder:
        stored = finder.run((run.folder or run.id) if isinstance(run, Run) else run, with_files=True)
    if not (store.folder_of(stored) / store.REPORT_FILE).exists():  # It was fetched, or cut short.
        with store.claimed(store.folder_of(stored)):
            export.write_files(stored)
    log.info("Starting the viewers...")
    return start_viewers(stored, tracking_uri)


def history(
    run: PathLike | None = None,
    *,
    config: int | str | None = None,
    where: Mapping[str, str] | Sequence[str] | None = None,
    runs_dir: PathLike = "profkit-runs",
    tracking_uri: str | None = None,
    experiment: str | None = None,
) -> History:
    """One config over time on like hardware: the run's first, or the one that `config` numbers from 1."""
    number = read_option("history", "config", config)
    with Finder(runs_dir, tracking_uri, experiment) as finder:
        return finder.history(run, number, read_option("history", "where", where) or {})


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
    limit = read_option("compare", "fail_slower", fail_slower)
    with Finder(runs_dir, tracking_uri) as finder:
        loaded = [item if isinstance(item, Run) else finder.run(item) for item in given]
    return compare_runs(loaded, read_option("compare", "tolerance", str(tolerance)), limit)


def analyze(
    *traces: PathLike | Sequence[PathLike],
    against: PathLike | None = None,
    peak_flops: str | float | None = None,
    peak_bandwidth: str | float | None = None,
    runs_dir: PathLike = "profkit-runs",
    tracking_uri: str | None = None,
) -> Analysis:
    """Explain Chrome JSON or XSpace traces, folders of them, or runs. `against` adds what changed from that trace.

    `peak_flops` and `peak_bandwidth`, such as "312T" and "2039GB/s", are the roofline's in place of the card's.
    """
    from profiler_kit.analysis.trace_files import analyze_paths

    flops = read_option("analyze", "peak_flops", peak_flops)
    bandwidth = read_option("analyze", "peak_bandwidth", peak_bandwidth)
    if (flops is None) != (bandwidth is None):
        raise ProfkitError("A roofline takes both --peak-flops and --peak-bandwidth.", "Give both, or neither.")
    peak = Peak(flops_per_s=flops, bytes_per_s=bandwidth, source="given") if flops else None
    paths = [path for entry in traces for path in ([entry] if isinstance(entry, str | os.PathLike) else entry)]
    with Finder(runs_dir, tracking_uri) as finder:
        return analyze_paths(
            [finder.traces(path) for path in paths],
            against and finder.traces(against),
            lambda path: peak or _stored_peak(path),
        )


def _stored_peak(trace: Path) -> Peak | None:
    """A trace of our own lies in its config's folder, and the run knows what that was held against."""
    with suppress(ProfkitError):
        if (file := trace.absolute().parent.parent / store.RUN_FILE).is_file():
            return next(
                (each.peak for each in store.read(file).results if each.folder == trace.absolute().parent.name), None
            )
    return None
