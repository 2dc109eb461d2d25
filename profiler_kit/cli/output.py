"""`--format` and `--output`, which every command that prints results shares."""

import errno
import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from profiler_kit.cli import console
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.options import FORMATS

if TYPE_CHECKING:
    from profiler_kit.core.explanations import Analysis
    from profiler_kit.core.listing import History
    from profiler_kit.core.memory import Predictions
    from profiler_kit.core.result import Run
    from profiler_kit.reports.document import Part

_SUFFIXES = {".html": "html", ".json": "json", ".csv": "csv", ".md": "markdown", ".txt": "table", "": "table"}


class Output:
    """Checked when made, so that a typing mistake shows before the measuring and not after."""

    unwritten = False
    """Whether some results of this command did not get where they were meant to go."""

    def __init__(
        self,
        format: str | None,
        file: str | None,
        inputs: Iterable[str | None] = (),
        stream: TextIO | None = None,
        *,
        verbose: bool = False,
    ) -> None:
        from profiler_kit.core import values

        self._stream, self._verbose = stream or sys.stdout, verbose
        self.shortened = False
        """Whether --verbose would have printed more."""
        self._file = Path(file).expanduser() if file and file != "-" else None
        if not (format := format or _SUFFIXES.get(self._file.suffix.lower() if self._file else "")):
            raise ProfkitError(
                f"The ending of {file} names no format.", f"Use {', '.join(filter(None, _SUFFIXES))}, or add --format."
            )
        self.format = values.pick(format, FORMATS, "format")
        if self._file:
            if self._file.is_file() and (
                self._file.name in ("run.json", "trace.json.gz")
                or any(each and os.path.exists(each) and self._file.samefile(each) for each in inputs)
            ):
                raise ProfkitError(f"--output would overwrite {file}, which profkit reads.", "Give another name.")
            if self._file.is_dir():
                raise ProfkitError(f"--output {file} is a folder.", "Give a file name.")
            if not os.access(self._file if self._file.exists() else self._file.parent, os.W_OK):
                raise ProfkitError(f"Cannot write {file}.", "Check that its folder exists and is writable.")

    def show(
        self,
        parts: "Callable[[], list[Part]]",
        rows: Callable[[], list[dict[str, Any]]],
        whole: Callable[[], object],
        subject: "Run | Analysis | History | Predictions | None" = None,
    ) -> None:
        """A `subject` gets the full report in HTML, where other results get their tables."""
        from profiler_kit.reports import data

        if self.format == "json":
            text = data.to_json(whole())
        elif self.format == "csv":
            text = data.to_csv(rows())
        elif self.format == "html":
            from profiler_kit.reports.page import content, render

            text = render(content.page_of(subject or parts()))
        else:
            text = self._words(parts())
        console.clear_status()
        if self._file:
            try:
                _write(self._file, text.encode())
                console.say(f"Wrote {self._file}")
                return
            except OSError as error:
                Output.unwritten = True
                console.say(f"Cannot write {self._file}: {error.strerror}. The results follow.", "warning: ")
        encoding = self._stream.encoding if self.format == "table" else "utf-8"
        try:
            self._stream.flush()
            self._stream.buffer.write(text.encode(encoding, errors="replace"))
            self._stream.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            # Python would try the stream again as it exits, and print a traceback.
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
            Output.unwritten = True
            console.say(f"Cannot write the output: {error.strerror}. Make room, or give --output.", "error: ")

    def _words(self, parts: "list[Part]") -> str:
        from profiler_kit.reports import document, markdown, terminal

        if self.format == "markdown":
            return markdown.render(parts)
        if self._file:
            return terminal.render(parts)
        if not self._verbose:
            parts, whole = terminal.one_screen(parts, console.width()), document.up_to(document.VERBOSE, parts)
            self.shortened = parts != whole
        colour = self._stream.isatty() and not os.environ.get("NO_COLOR")
        return terminal.render(parts, console.width(), colour, "utf" in self._stream.encoding.lower())

    def say_more(self) -> None:
        if self.shortened:
            console.say("")
            console.say("--verbose prints more.")

    def show_run(self, run: "Run") -> None:
        from profiler_kit.reports import data, runs

        self.show(lambda: runs.describe(run), lambda: data.run_rows(run), lambda: data.run_data(run), run)


def _write(file: Path, data: bytes) -> None:
    """A full disk must leave the old file whole. A device or a pipe can only be written to."""
    from profiler_kit.storage import store

    if (file.exists() and not file.is_file()) or file.is_relative_to("/dev") or not os.access(file.parent, os.W_OK):
        file.write_bytes(data)
        return
    mode = file.stat().st_mode if file.exists() else None
    try:
        store.write_atomically(file.resolve(), data)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.EPERM):
            raise
        file.write_bytes(data)  # A file that is mounted into a container cannot be replaced.
        return
    if mode:
        file.chmod(mode)


def exit_code(run: "Run") -> int:
    """The gravest thing that happened."""
    from profiler_kit.storage import store

    results = run.results
    gated = [result for result in results if result.plan.fail_slower is not None]
    if run.interrupted:
        return 130
    if any(result.comparison and result.comparison.regression for result in results):
        return 3
    # Under the gate, a config that did not run or carries no interval is never a pass.
    unjudged = [r for r in gated if r.baseline is not None and not (r.comparison and r.comparison.low)]
    if unjudged or any(result.status != "ok" for result in gated):
        return 1
    statuses = {result.status for result in results}
    if "ok" not in statuses or statuses & {"error", "crashed", "timeout", "interrupted"}:
        return 1
    return 4 if (run.mlflow and run.mlflow.error) or store.is_unsaved(run) else 0


def say_where(run: "Run", out: Output) -> None:
    from profiler_kit.core.shell import run_word
    from profiler_kit.reports.runs import shown_path
    from profiler_kit.storage import store
    from profiler_kit.tracking import mlflow

    if store.is_unsaved(run):
        return
    folder = shown_path(run.folder or "")
    console.say("")
    report = Path(folder, store.REPORT_FILE)
    console.say(*((str(report), "Report ") if report.is_file() else (folder, "Saved  ")))
    if run.mlflow and mlflow.is_server(run.mlflow.uri) and (link := mlflow.link(run, run.mlflow.uri)):
        console.say(link, "MLflow ")
    target = run_word(folder)
    if out.shortened:
        console.say(f"profkit show {target} --verbose", "More   ", wrap=False)
    if (run.interrupted or any(result.status == "interrupted" for result in run.results)) and not run.watched:
        console.say(f"profkit {'tune' if run.tuning else 'run'} --resume {target}", "Finish ", wrap=False)
    elif any(result.step_ms for result in run.results):
        console.say(f"profkit ui {target}", "Charts ", wrap=False)
