"""The run folder: `profkit-runs/<run id>/run.json`, and a folder per config."""

import logging
import os
import re
import secrets
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from profiler_kit.errors import ProfkitError
from profiler_kit.records import SCHEMA_VERSION, Run
from profiler_kit.values import suggest

RUN_FILE = "run.json"
TRACE_FILE = "trace.json.gz"
XSPACE_FILE = "plugins/profile/trace/host.xplane.pb"
REPORT_FILE = "report.html"
LOG_FILE = "worker.log"

log = logging.getLogger(__name__)


class _Version(msgspec.Struct):
    schema_version: int


def create(runs_dir: Path) -> Run:
    """A new, empty run with a folder of its own."""
    now = datetime.now(UTC)
    run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    folder = (runs_dir / run_id).absolute()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        raise ProfkitError(f"Cannot create {folder}: {error.strerror}.", "Choose another --runs-dir.") from None
    return Run(id=run_id, created_utc=now.isoformat(timespec="milliseconds"), folder=str(folder))


def folder_of(run: Run) -> Path:
    if run.folder is None:
        raise ProfkitError(f"Run {run.id} is not stored on this machine.")
    return Path(run.folder)


def folder_name(index: int, label: str) -> str:
    return f"{index + 1:02}-" + re.sub(r"[^A-Za-z0-9_.]+", "-", label)[-80:].strip("-.")


def encode(run: Run) -> bytes:
    """The stored form. It holds no path from outside the run's folder, so the folder can be moved."""
    results = [
        msgspec.structs.replace(result, trace=result.trace and f"{result.folder}/{TRACE_FILE}")
        for result in run.results
    ]
    return msgspec.json.encode(msgspec.structs.replace(run, results=results, folder=None))


def save(run: Run) -> None:
    write_atomically(folder_of(run) / RUN_FILE, encode(run))


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def decode(data: bytes, origin: str) -> Run:
    try:
        version = msgspec.json.decode(data, type=_Version).schema_version
        if version > SCHEMA_VERSION:
            raise ProfkitError(
                f"{origin} is in format {version}, and this profkit reads up to {SCHEMA_VERSION}.",
                "Upgrade profkit to open it.",
            )
        run = msgspec.json.decode(data, type=Run)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProfkitError(f"{origin} is damaged, or is not a profkit run: {error}.") from None
    indexes = [result.baseline or 0 for result in run.results]
    indexes += [index for best in run.best for index in (best.baseline, best.best, *best.ties)]
    if not all(0 <= index < len(run.results) for index in indexes):
        raise ProfkitError(f"{origin} is damaged: it refers to a result that it does not hold.")
    if not all(re.fullmatch(r"(\w[\w.-]*)?", result.folder) for result in run.results):
        raise ProfkitError(f"{origin} is damaged: it names a folder outside its own.")
    return run


def read(path: Path) -> Run:
    try:
        run = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ProfkitError(f"Cannot read {path}: {error.strerror}.") from None
    run.folder = str(path.absolute().parent)
    for result in run.results:
        if result.trace:
            result.trace = os.path.join(run.folder, result.trace)
    return run


def _files(runs_dir: Path) -> list[Path]:
    """Newest first: an id starts with its time."""
    return sorted(runs_dir.glob(f"*/{RUN_FILE}"), reverse=True)


def each(runs_dir: Path) -> Iterator[Run]:
    """Every stored run that opens, newest first."""
    for path in _files(runs_dir):
        try:
            yield read(path)
        except ProfkitError as error:
            log.warning("%s", error)


def find(reference: str | os.PathLike[str] | None, runs_dir: Path) -> Run | None:
    """By path, id, unique prefix or name; the latest when `reference` is None."""
    if reference is None or reference == "latest":
        if run := next(each(runs_dir), None):
            return run
        raise ProfkitError(f"There are no runs in {runs_dir}.", "Make one with `profkit run`, or give --runs-dir.")
    text = os.fspath(reference)
    for path in (Path(text), Path(text) / RUN_FILE, runs_dir / text / RUN_FILE):
        if os.path.isfile(path):
            return read(path)
    matches = [path for path in _files(runs_dir) if text and path.parent.name.startswith(text)]
    if len(matches) > 1:
        names = ", ".join(path.parent.name for path in matches[:3])
        raise ProfkitError(f"{len(matches)} runs start with {text!r}.", f"Give more of the id, as in {names}.")
    return read(matches[0]) if matches else next((run for run in each(runs_dir) if run.name == text), None)


def not_found(reference: object, runs_dir: Path) -> ProfkitError:
    ids = [path.parent.name for path in _files(runs_dir)]
    hint = suggest(str(reference), ids, "`profkit list` shows the stored runs.")
    return ProfkitError(f"There is no run {str(reference)!r} in {runs_dir}.", hint)
