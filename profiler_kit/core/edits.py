"""Edits to a script's source and arguments, and what is made from them: the new files, a diff and a recipe."""

import ast
import difflib
import hashlib
import io
import os
import re
import shlex
import textwrap
import tokenize
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

_WITH, _WITHOUT = "# start it with ", "# start it without "


class Edit(Struct, frozen=True):
    """New text for a span of a file, which is counted in characters."""

    file: str
    start: int
    end: int
    text: str


class Argument(Struct, frozen=True):
    """A new value for one of the script's own options."""

    flags: tuple[str, ...]
    """All its spellings."""

    words: tuple[str, ...]
    """What stands in its place. Empty takes it out."""

    takes_value: bool = True


class Edits(Struct, frozen=True, kw_only=True):
    """What gives a script a config's settings without profkit."""

    settings: list[str] = []
    """Those that these edits and arguments hold."""

    edits: list[Edit] = []
    digests: dict[str, str] = {}
    """Of each edited file as it was, by its real path."""

    arguments: list[Argument] = []
    catches: list[str] = []
    left_out: dict[str, str] = {}
    """For each setting that no edit gives, the reason."""


class CannotEdit(Exception):
    """Its message is the reason, worded to follow a colon."""


def read_source(file: str) -> tuple[str, str, str]:
    """A file's text with its own line endings, its encoding and its digest."""
    try:
        data = Path(file).read_bytes()
        encoding = tokenize.detect_encoding(io.BytesIO(data).readline)[0]
        return data.decode(encoding), encoding, hashlib.sha256(data).hexdigest()
    except (OSError, SyntaxError, ValueError):
        raise CannotEdit(f"{os.path.basename(file)} cannot be read") from None


def edited(text: str, edits: list[Edit]) -> str:
    """Insertions at one place keep their order."""
    pieces, done = list[str](), 0
    for edit in sorted(edits, key=lambda each: (each.start, each.end)):
        if edit.start < done:
            raise CannotEdit("another setting changes the same code")
        pieces, done = [*pieces, text[done : edit.start], edit.text], edit.end
    return "".join([*pieces, text[done:]])


def _versions(edits: Edits) -> Iterator[tuple[str, str, str, str]]:
    """Each file, with its old text, its new text and its encoding."""
    for file, digest in edits.digests.items():
        text, encoding, found = read_source(file)
        if found != digest:
            raise CannotEdit(f"{os.path.basename(file)} has changed since it was measured")
        yield file, text, edited(text, [each for each in edits.edits if each.file == file]), encoding


def new_files(edits: Edits) -> dict[str, bytes]:
    return {file: new.encode(encoding) for file, _, new, encoding in _versions(edits)}


def new_lines(edits: Edits) -> dict[str, list[str]]:
    """The lines of each patched file. A file that has changed since has none."""
    try:
        return {file: _lines(new) for file, _, new, _ in _versions(edits)}
    except CannotEdit:
        return {file: [] for file in edits.digests}


def _lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def new_arguments(arguments: list[str], changes: list[Argument]) -> list[str]:
    """An option that is given keeps its place, and another goes to the end."""
    for change in changes:
        kept, at, words = list[str](), None, iter(arguments)
        for word in words:
            if word.partition("=")[0] not in change.flags:
                kept.append(word)
                continue
            at = len(kept)
            if change.takes_value and "=" not in word:
                next(words, None)
        at = len(kept) if at is None else at
        arguments = [*kept[:at], *change.words, *kept[at:]]
    return arguments


def diff(edits: Edits, folder: str, context: int = 3) -> bytes:
    """With paths from `folder`. It has no `diff --git` line, after which git would take them from its own root."""
    lines: list[bytes] = []
    for file, *texts, encoding in _versions(edits):
        old, new = (io.BytesIO(text.encode(encoding)).readlines() for text in texts)
        name = os.fsencode(os.path.relpath(file, folder))
        name += b"\t" * (b" " in name)  # Without the tab, `patch` ends the name at its first space.
        lines += difflib.diff_bytes(difflib.unified_diff, old, new, b"a/" + name, b"b/" + name, n=context)
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


class _Change(NamedTuple):
    name: str
    first: int
    """The number of its first line, or of the line before which it inserts."""

    old: list[str]
    new: list[str]
    within: str
    """Names the call that it lies in, if that begins on an earlier line."""


def _changes(edits: Edits) -> Iterator[_Change]:
    for file, *texts, _ in _versions(edits):
        old, new = map(_lines, texts)
        name = os.path.basename(file) if (name := os.path.relpath(file)).startswith("..") else name
        calls: list[ast.Call] = []
        with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):  # The script's Python may be newer.
            calls = [each for each in ast.walk(ast.parse(texts[0])) if isinstance(each, ast.Call)]
        for kind, first, last, start, end in difflib.SequenceMatcher(None, old, new).get_opcodes():
            around = [each.func for each in calls if each.lineno <= first < (each.end_lineno or 0)]
            called = around and re.search(r"[\w.]+$", ast.unparse(around[-1]))  # Outer calls come first.
            if kind != "equal":
                within = f", in {called[0]}(...)" if called else ""
                yield _Change(name, first + 1, old[first:last], new[start:end], within)


def _dedented(lines: list[str]) -> list[str]:
    return textwrap.dedent("\n".join(lines)).split("\n")


def changed_lines(edits: Edits) -> list[str]:
    """The diff without its surroundings, and with each change under its place."""
    lines: list[str] = []
    for each in _changes(edits):
        old, new = ([line for line in side if line.strip()] for side in (each.old, each.new))
        signed = zip("-" * len(old) + "+" * len(new), _dedented(old + new), strict=False)
        lines += [f"{each.name}:{each.first}{each.within}", *map(" ".join, signed)] if old or new else []
    return lines


def recipe(edits: Edits) -> list[str]:
    """The new lines under their places, and then the arguments, the catches and what was left out."""
    lines: list[str] = []
    for name, first, old, new, within in _changes(edits):
        added = textwrap.dedent("\n".join(new)).strip("\n").splitlines()
        if not new:
            lines += [f"# {name}:{at}: take out {line.strip()}" for at, line in enumerate(old, first) if line]
        elif not old:
            lines += [f"# {name}:{first}, before that line{within}", *added]
        else:
            lines += [f"# {name}:{first}" + f"-{first + len(old) - 1}" * (len(old) > 1) + within, *added]
    for each in edits.arguments:
        lines.append(_WITH + shlex.join(each.words) if each.words else _WITHOUT + each.flags[0])
    return lines + [f"# {each}" for each in caveats(edits)]


def split_options(lines: list[str], arguments: list[str]) -> tuple[list[str], list[str]]:
    """The script's arguments with the options that a recipe changes, and the rest of that recipe."""
    rest = []
    for line in lines:
        if line.startswith(_WITH):
            words = tuple(shlex.split(line.removeprefix(_WITH)))
            arguments = new_arguments(arguments, [Argument(words[:1], words, takes_value=len(words) > 1)])
        elif line.startswith(_WITHOUT) and (flag := line.removeprefix(_WITHOUT)) in arguments:
            arguments = [each for each in arguments if each != flag]
        else:
            rest.append(line)
    return arguments, rest


def caveats(edits: Edits) -> list[str]:
    """The catches, and the settings that were left out."""
    left_out = [f"no edit gives --{name.replace('_', '-')}: {why}" for name, why in edits.left_out.items()]
    return [*edits.catches, *left_out]


class Patched(Struct, kw_only=True):
    """The config for which a run has tried the script's patched copy, and what that copy was started with."""

    result: int
    settings: list[str]
    """Those that the patch and the arguments hold."""

    left_out: list[str] = []
    """Those that profkit still applied from outside."""

    has_edits: bool = True
    """False where arguments alone give the settings."""

    arguments: list[Argument] = []
    environment: dict[str, str] = {}
    """The variables that give its allocator."""

    folder: str | None = None
    """Where the patch applies, if not in the folder in which the run began."""

    diff: list[str] = []
    """The patch's lines with their secrets hidden, for the report."""

    changed_lines: list[str] = []
    """The same without their surroundings, for the terminal."""

    caveats: list[str] = []
