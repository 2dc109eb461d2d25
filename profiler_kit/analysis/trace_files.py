"""Explain the traces that some paths name."""

import logging
import re
from collections.abc import Callable, Iterable, Sequence
from os import PathLike
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis.findings import diagnose
from profiler_kit.analysis.findings.advice import Command
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.explanations import Analysis, Explanation
from profiler_kit.core.peaks import Peak
from profiler_kit.core.values import suggest
from profiler_kit.traces.columns import TraceColumns
from profiler_kit.traces.difference import difference
from profiler_kit.traces.explain import explain
from profiler_kit.traces.reading import read_trace

_ENDINGS = ((".json", ".json.gz"), (".xplane.pb", ".xplane.pb.gz"))

PeakOf = Callable[[Path], Peak | None]

log = logging.getLogger(__name__)


def analyze_paths(
    given: Sequence[str | PathLike[str]], other: str | PathLike[str] | None, peak: PeakOf = lambda path: None
) -> Analysis:
    if not given:
        raise ProfkitError("No trace was given.", "Name a trace file or a folder of them.")
    paths, against = [Path(path).expanduser() for path in given], Path(other).expanduser() if other else None
    for path in (*paths, *([against] if against else [])):
        if not path.exists():
            others = list(map(str, path.parent.glob("*"))) if path.parent.is_dir() else []
            raise ProfkitError(f"There is no file or folder {path}.", suggest(str(path), others, "Check the path."))
    traces = [found for path in paths for found in _explain(path, peak)]
    analysis = Analysis(traces=traces, findings=diagnose(traces, "analyze"))
    if against:
        analysis.against = _explain(against, peak)
        by_rank = {found.rank: found for found in analysis.against}
        if len(by_rank) < len(analysis.against) or (len(by_rank) > 1 and any(t.rank not in by_rank for t in traces)):
            hint = "Give one trace, or a folder with the same ranks."
            raise ProfkitError(f"--against {against} holds {len(analysis.against)} traces that cannot be paired.", hint)
        analysis.differences = [difference(by_rank.get(found.rank, analysis.against[0]), found) for found in traces]
    return analysis


def explained(
    trace: TraceColumns, file: str, command: Command, peak: Peak | None = None, update_bytes: int = 0
) -> Explanation:
    evidence = explain(trace, file, peak, update_bytes)
    return structs.replace(evidence.explanation, findings=diagnose(evidence, command))


def _explain(path: Path, peak: PeakOf) -> list[Explanation]:
    if not path.is_dir():
        log.debug("reading %s", path)
        trace = read_trace(path)
        try:
            return [explained(trace, str(path), "analyze", peak(path))]
        except ProfkitError as error:
            raise ProfkitError(f"Cannot analyse {path}. {error.message}", error.hint) from None
    found, errors = [], []
    for file in _traces_in(path):
        try:
            found += _explain(file, peak)
        except ProfkitError as error:
            errors.append(error)
    if not found:
        raise (
            errors[0]
            if errors
            else ProfkitError(f"There is no trace in {path}.", "Give a .json, .json.gz or .xplane.pb.")
        )
    for error_ in errors:
        log.warning("%s It is left out.", error_.message)
    return sorted(found, key=lambda each: each.rank or 0)


def _traces_in(folder: Path) -> list[Path]:
    """The folder's own, or else those below it. An XSpace there that has JSON beside it is a copy of that."""
    files = _ending_in(sum(_ENDINGS, ()), folder.iterdir())
    for endings in _ENDINGS:
        files = files or _ending_in(endings, folder.rglob("*"))
    # Numbers in a name sort as numbers: rank 10 follows rank 9.
    return sorted(filter(Path.is_file, files), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(20), str(path)))


def _ending_in(endings: tuple[str, ...], paths: Iterable[Path]) -> list[Path]:
    """Less a run's own files, and hidden ones, which are caches."""
    return [path for path in paths if path.name.endswith(endings) and path.name != "run.json" and path.name[0] != "."]
