"""Limits on the size of options, so that absurd input is refused at once."""

from collections.abc import Mapping
from typing import Any

from profiler_kit.core.errors import ProfkitError

MAX_DEPTH = 32
MAX_KEYS = 1_000
MAX_ITEMS = 100_000
MAX_CHARACTERS = 1_000_000
MAX_VARIABLE_BYTES = 100_000
"""Linux starts no program with one of over 128 KiB."""

_HINT = "Put large data into a file, and give its path."


def too_deep(what: str) -> ProfkitError:
    return ProfkitError(f"{what} is nested more than {MAX_DEPTH} levels deep.", _HINT)


def check_size(value: Any, what: str) -> None:
    """Refuse a value that is too large. It walks level by level, since the value may be deep or hold itself."""
    level, items = [value], 0
    for _ in range(MAX_DEPTH + 1):
        below: list[Any] = []
        for each in level:
            if isinstance(each, str) and len(each) > MAX_CHARACTERS:
                raise ProfkitError(f"{what} has a text of more than {MAX_CHARACTERS:,} characters.", _HINT)
            if isinstance(each, Mapping | list | tuple | range):
                inner = [*each, *each.values()] if isinstance(each, Mapping) else each[: MAX_ITEMS + 1]
                if (items := items + len(inner)) > MAX_ITEMS:
                    raise ProfkitError(f"{what} has more than {MAX_ITEMS:,} items.", _HINT)
                below += inner
        if not (level := below):
            return
    raise too_deep(what)
