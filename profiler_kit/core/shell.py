"""Write commands so that a shell reads back the same words."""

import os
import re
import shlex
from pathlib import Path

_MARK = "\0"  # No argument can hold it.


def variable(name: str) -> str:
    """A placeholder, within a word, for the value of an environment variable."""
    return f"{_MARK}{name}{_MARK}"


def variables_in(word: str) -> list[str]:
    return word.split(_MARK)[1::2]


def expand(word: str) -> str:
    """The word with its placeholders filled in. Raises KeyError for a variable that is not set."""
    return "".join(os.environ[part] if index % 2 else part for index, part in enumerate(word.split(_MARK)))


def quote(word: str) -> str:
    """Quote a word for a shell, on one line. With a variable that is not set, the shell stops and names it."""
    parts = enumerate(word.split(_MARK))
    return "".join(f'"${{{part}:?}}"' if index % 2 else _literal(part) for index, part in parts if part) or "''"


def _literal(text: str) -> str:
    if text.isprintable():
        return shlex.quote(text)
    plain = set(range(32, 127)) - set(b"\\'!")
    return "$'" + "".join(chr(byte) if byte in plain else f"\\{byte:03o}" for byte in os.fsencode(text)) + "'"


def run_word(folder: str) -> str:
    """What names a stored run in a command: its id in the usual folder, and elsewhere its path."""
    path = Path(folder)
    path = path.relative_to(os.getcwd()) if path.is_relative_to(os.getcwd()) else path
    return quote(path.name if path.parent == Path("profkit-runs") else re.sub("^-", "./-", str(path)))


def unbroken(text: str, space: str) -> str:
    """Replace each space within backticks by `space`, so that wrapping leaves a command on one line."""
    return re.sub(r"`[^`\n]*`", lambda found: found[0].replace(" ", space), text)
