"""The run folder: `profkit-runs/<run id>/run.json`, and a folder per config."""

import errno
import logging
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import msgspec

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.explanations import Change
from profiler_kit.core.facts import from_applied
from profiler_kit.core.listing import Entry, entry_of
from profiler_kit.core.ranks import rank_path
from profiler_kit.core.result import SCHEMA_VERSION, Result, Run
from profiler_kit.core.values import suggest

RUN_FILE = "run.json"
TRACE_FILE = "trace.json.gz"
REPORT_FILE = "report.html"
ENTRY_FILE = ".entry.json"
LOG_FILE = "worker.log"
PATCH_FILE = "tune.patch"

log = logging.getLogger(__name__)


class _Version(msgspec.Struct):
    schema_version: int


class _Cached(msgspec.Struct):
    """A run's entry, which holds while its file has this size and time."""

    stamp: tuple[int, int]
    entry: Entry
    version: Literal[2]


class InUse(ProfkitError):
    pass


def create(runs_dir: Path, *, even_if_full: bool = False) -> Run:
    """A new, empty run with a folder of its own. On a full disk, `even_if_full` gives one that cannot be saved."""
    now = datetime.now(UTC)
    run_id = f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
    folder = (runs_dir / run_id).absolute()
    try:
        folder.mkdir(parents=True)
    except OSError as error:
        if not (even_if_full and error.errno in (errno.ENOSPC, errno.EDQUOT)):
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
    results = [_with_traces_in("", result) for result in run.results]
    stored = msgspec.structs.replace(run, results=results, patch=run.patch and PATCH_FILE)
    return msgspec.json.encode(msgspec.structs.replace(stored, folder=None, unsaved=msgspec.UNSET))


def _with_traces_in(folder: str, result: Result) -> Result:
    path = os.path.join(folder, result.folder, TRACE_FILE)
    ranks = [msgspec.structs.replace(rank, trace=rank.trace and rank_path(path, rank.rank)) for rank in result.ranks]
    return msgspec.structs.replace(result, trace=result.trace and path, ranks=ranks)


def trace_names(result: Result) -> list[str]:
    """The traces in a config's folder."""
    ranks = [rank_path(TRACE_FILE, rank.rank) for rank in result.ranks if rank.trace and rank.rank]
    return ([TRACE_FILE] if result.trace else []) + ranks


def save(run: Run) -> None:
    write_atomically(folder_of(run) / RUN_FILE, encode(run))
    _cache_entry(folder_of(run) / RUN_FILE, run)


def keep(run: Run) -> None:
    """Save, if that can be done. A full disk must not end a run whose results can still be printed."""
    warned = is_unsaved(run)
    run.notes, run.unsaved = [note for note in run.notes if note != run.unsaved], msgspec.UNSET
    try:
        save(run)
    except OSError as error:
        run.unsaved = f"The run could not be saved in {run.folder}: {error.strerror}."
        run.notes.append(run.unsaved)
        if not warned:
            log.warning("%s", run.unsaved)


def is_unsaved(run: Run) -> bool:
    return run.unsaved is not msgspec.UNSET


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Lock a run's folder, since only one process may write it. The lock ends with the process."""
    from filelock import FileLock, Timeout

    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise InUse(f"Another profkit is working on {folder}.", "Wait for it to end.") from None
    except OSError:
        pass  # Where no lock can be made, nothing else can be written either.
    try:
        yield
    finally:
        lock.release()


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
        for result in run.results:
            from_applied(result.applied)  # Checks the types now, so that no report fails on them.
            if result.comparison and result.comparison.why:
                result.comparison.why = list(map(_with_kind, result.comparison.why))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ProfkitError(f"{origin} is damaged, or is not a profkit run: {error}.") from None
    indexes = [result.baseline or 0 for result in run.results]
    indexes += [index for best in run.best for index in (best.baseline, best.best, *best.ties)]
    if not all(0 <= index < len(run.results) for index in indexes):
        raise ProfkitError(f"{origin} is damaged: it refers to a result that it does not hold.")
    if not all(re.fullmatch(r"\w[\w.-]*", result.folder) for result in run.results):
        raise ProfkitError(f"{origin} is damaged: it names a folder outside its own.")
    return run


def _with_kind(change: Change) -> Change:
    """The first releases stored a kind of work and its phase as one key."""
    if change.kind:
        return change
    kind, _, phase = change.name.rpartition(" ")
    if phase in ("data", "forward", "backward", "update") and kind != "waiting for":
        return msgspec.structs.replace(change, kind=kind, phase=phase)
    return msgspec.structs.replace(change, kind=change.name)


def read(path: Path) -> Run:
    try:
        run = decode(path.read_bytes(), str(path))
    except OSError as error:
        raise ProfkitError(f"Cannot read {path}: {error.strerror}.") from None
    run.folder = str(path.absolute().parent)
    run.results = [_with_traces_in(run.folder, result) for result in run.results]
    run.patch = str(patch) if run.patch and (patch := Path(run.folder, PATCH_FILE)).is_file() else None
    return run


def files(runs_dir: Path) -> list[Path]:
    """The paths of all stored runs, newest first: an id starts with its time."""
    try:
        names = sorted(os.listdir(runs_dir), reverse=True)
    except OSError:
        return []
    return [runs_dir / name / RUN_FILE for name in names if os.path.isfile(f"{runs_dir}/{name}/{RUN_FILE}")]


def entries(runs_dir: Path) -> Iterator[Entry]:
    """Every stored run that opens, newest first."""
    decoder = msgspec.json.Decoder(_Cached)
    for path in files(runs_dir):
        with suppress(OSError, msgspec.DecodeError):
            cached = decoder.decode(path.with_name(ENTRY_FILE).read_bytes())
            if cached.stamp == _stamp(path):
                yield cached.entry
                continue
        try:
            yield _cache_entry(path, read(path))
        except ProfkitError as error:
            log.warning("%s", error)


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _cache_entry(path: Path, run: Run) -> Entry:
    entry = msgspec.structs.replace(entry_of(run), stored=True)
    with suppress(OSError):
        path.with_name(ENTRY_FILE).write_bytes(msgspec.json.encode(_Cached(_stamp(path), entry, 2)))
    return entry


def find(reference: str | os.PathLike[str] | None, runs_dir: Path) -> Run | None:
    """A stored run by path, id, unique prefix or name; the latest when `reference` is None."""
    if reference is None or reference == "latest":
        for path in files(runs_dir):
            try:
                return read(path)
            except ProfkitError as error:
                log.warning("%s", error)
        return None
    text = os.fspath(reference)
    for path in (Path(text), Path(text) / RUN_FILE, runs_dir / text / RUN_FILE):
        if os.path.isfile(path):
            return read(path)
    matches = [path for path in files(runs_dir) if text and path.parent.name.startswith(text)]
    if len(matches) > 1:
        raise ambiguous(text, [path.parent.name for path in matches])
    named = (runs_dir / entry.id / RUN_FILE for entry in entries(runs_dir) if entry.name == text)
    found = next(iter(matches), None) or next(named, None)
    return read(found) if found else None


def ambiguous(prefix: str, ids: list[str]) -> ProfkitError:
    return ProfkitError(f"{len(ids)} runs start with {prefix!r}.", f"Give more of the id, as in {', '.join(ids[:3])}.")


def not_found(reference: str | None, runs_dir: Path, elsewhere: list[str]) -> ProfkitError:
    if reference is None:
        return ProfkitError(f"There are no runs in {runs_dir}.", "Make one with `profkit run`, or give --runs-dir.")
    ids = [path.parent.name for path in files(runs_dir)] + elsewhere
    hint = suggest(
        reference, ids, "`profkit list` shows the runs." + (" --tracking-uri adds a server's." if not elsewhere else "")
    )
    return ProfkitError(f"There is no run {reference!r} in {runs_dir}{' or in MLflow' if elsewhere else ''}.", hint)
