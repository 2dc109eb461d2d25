"""Walk the objects that can be reached from some variables, and name each as the user's code would."""

import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

MOST_OBJECTS, MOST_ITEMS, MOST_DEPTH = 30_000, 2_000, 7
_ATOMS = (str, bytes, int, float, complex, type(None))
_OPAQUE = (type, types.ModuleType, types.FunctionType, types.FrameType, logging.Logger)


def walk(roots: Iterable[tuple[str, Any]], is_leaf: Callable[[Any], bool]) -> Iterator[tuple[str, Any]]:
    """The nearest first. Numbers and strings are given under each of their names, and other objects once."""
    waiting = deque((name, value, 0) for name, value in roots)
    seen: dict[int, Any] = {}
    for _ in range(MOST_OBJECTS):
        if not waiting:
            return
        name, value, depth = waiting.popleft()
        if issubclass(type(value), _ATOMS):
            yield name, value
        elif id(value) not in seen and not issubclass(type(value), _OPAQUE):
            seen[id(value)] = value
            yield name, value
            if depth < MOST_DEPTH and len(waiting) < MOST_OBJECTS and not is_leaf(value):
                waiting += ((name + step, child, depth + 1) for step, child in _children(value))


def _children(value: Any) -> list[tuple[str, Any]]:
    """Read past any method of the object's own, which may be slow or have effects."""
    kind = type(value)
    found: list[tuple[str, Any]] = []
    if issubclass(kind, dict):
        items = list(itertools.islice(dict.items(value), MOST_ITEMS))
        found = [(f"[{key if type(key) in _ATOMS else place!r}]", item) for place, (key, item) in enumerate(items)]
    elif base := next((each for each in (list, tuple, deque) if issubclass(kind, each)), None):
        entries = list(itertools.islice(base.__iter__(value), MOST_ITEMS))
        found = [(f"[{place}]", item) for place, item in enumerate(entries)]
    elif kind is types.MethodType:
        return [("", value.__self__)]
    try:
        attributes = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return found
    return found + [
        (f".{name}", item) for name, item in list(attributes.items()) if not str(name).startswith("_profkit")
    ]
