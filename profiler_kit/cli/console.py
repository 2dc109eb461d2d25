"""Progress, warnings and errors, all on stderr."""

import logging
import shutil
import sys
import textwrap
import time

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.options import flag_of, options_of
from profiler_kit.core.shell import unbroken

LONGEST = 2000
"""Of an error, which may quote a huge value."""

_CLEAR_LINE = "\r\x1b[K"
_progress: list[int] = []
"""For each row of progress since anything else was said, the terminal's width at the time."""


class _StatusLine(logging.Handler):
    """Debug records are a status line that the next one replaces. Nothing here runs beside a timed step."""

    def __init__(self) -> None:
        super().__init__()
        self._stage = ""
        self._shown_at = 0.0
        self._rounds: set[str] = set()  # A cluster's run side by side.

    def emit(self, record: logging.LogRecord) -> None:
        from profiler_kit.reports.text import printable

        text = printable(record.getMessage())
        if record.levelno > logging.DEBUG:
            self._rounds.clear()
            before = list(_progress)
            rows = say(text, "warning: " if record.levelno >= logging.WARNING else "")
            if record.levelno == logging.INFO:
                _progress[:] = before + [width()] * rows
            return
        stage = printable(getattr(record, "stage", text))
        later_round, timing = getattr(record, "later_round", False), getattr(record, "timing", False)
        if sys.stderr.isatty():
            if stage != self._stage or time.monotonic() - self._shown_at > 0.25:
                sys.stderr.write(_CLEAR_LINE + text[: width() - 1])
                sys.stderr.flush()
                self._shown_at = time.monotonic()
        elif stage != self._stage and stage not in self._rounds and (timing or not later_round):
            say(stage)  # A log gets each stage once, and of later rounds only that they are timed.
            if later_round:
                self._rounds.add(stage)
        self._stage = stage


def show_progress() -> None:
    logger = logging.getLogger("profiler_kit")
    logger.handlers = [_StatusLine()]
    logger.setLevel(logging.DEBUG)
    logger.propagate = False


def width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def clear_status() -> None:
    if sys.stderr.isatty():
        sys.stderr.write(_CLEAR_LINE)
        sys.stderr.flush()


def erase_progress() -> None:
    """Take back the last lines of progress, which the results replace. A resized terminal has wrapped them anew."""
    if sys.stderr.isatty() and set(_progress) == {width()}:
        sys.stderr.write(f"\x1b[{len(_progress)}F\x1b[J")
    _progress.clear()


def say(text: str, lead: str = "", *, wrap: bool = True) -> int:
    """Returns the number of lines."""
    from profiler_kit.reports.text import printable

    clear_status()
    _progress.clear()
    text = lead + printable(text)
    if wrap and sys.stderr.isatty():
        wrapper = textwrap.TextWrapper(
            width(), subsequent_indent=" " * len(lead), break_long_words=False, break_on_hyphens=False
        )
        text = wrapper.fill(unbroken(text, "\0")).replace("\0", " ")
    sys.stderr.write(text + "\n")
    return text.count("\n") + 1


def fail(error: ProfkitError) -> None:
    from profiler_kit.core.secrets import Secrets

    (secrets := Secrets()).hide_arguments(sys.argv[1:])  # An error may quote what was typed.
    for text, lead in ((error.message, "error: "), (error.hint, " hint: ")):
        if text:
            text = secrets.hide_text(text)
            say(text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} ... {text[-LONGEST // 2 :]}", lead)


def say_if_misplaced(arguments: list[str], command: str) -> None:
    """For a script that failed: it may have been given an option that was meant for us."""
    flags = {flag_of(row.keyword) for row in options_of(command).values()}
    if ours := [name for each in arguments if (name := each.partition("=")[0]).replace("_", "-") in flags]:
        say(f"{ours[0]} came after the script, so the script got it. If it is profkit's, put it first.", "hint: ")
