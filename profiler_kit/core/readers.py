"""Read the values of options that are lists, pairs, names or paths. `values.py` reads single numbers and words."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from profiler_kit.core import limits, values
from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.values import Reader, one_text


def path(value: Any, flag: str) -> Path:
    return Path(one_text(value, flag)).expanduser()


def names(value: Any, flag: str) -> list[str]:
    return [name for item in _as_list(value) for name in values.split_list(str(item))]


def shape(value: Any, flag: str) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple) else re.split(r"[,xX]", str(value).strip("[]() "))
    return tuple(values.whole_number(size, f"Each size in {flag}", least=1) for size in sizes or [""])


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def axis(value: Any, flag: str, read: Reader) -> list[Any]:
    parts = [
        part
        for item in _as_list(value)
        for part in (values.split_values(item, flag) if isinstance(item, str) else [item])
        if part != ""
    ]
    if not parts:
        raise ProfkitError(f"{flag} needs a value.")
    return [AS_IS if isinstance(part, str) and values.match(part, [AS_IS]) else read(part, flag) for part in parts]


def _pairs(value: Any, flag: str, prefix: str = "") -> list[tuple[str, Any]]:
    """`KEY=VALUE` strings or a mapping. TOML reads `cudnn.benchmark` as nested tables, so those are joined."""
    pairs: list[tuple[str, Any]] = []
    if isinstance(value, Mapping):
        for key, item in value.items():
            nested = isinstance(item, Mapping) and flag != "--arg"
            pairs += _pairs(item, flag, f"{prefix}{key}.") if nested else [(f"{prefix}{key}".strip(), item)]
        return pairs
    for item in _as_list(value):
        key, equals, text = str(item).partition("=")
        if not equals or not key.strip():
            raise ProfkitError(f"{flag} takes KEY=VALUE, not {item!r}.")
        pairs.append((key.strip(), text))
    return pairs


def _few_pairs(value: Any, flag: str) -> list[tuple[str, Any]]:
    limits.check_size(value, flag)
    pairs = _pairs(value, flag)
    if len(dict(pairs)) > limits.MAX_KEYS:
        raise ProfkitError(f"{flag} has more than {limits.MAX_KEYS:,} keys.", "Give fewer.")
    return pairs


def as_typed(text: str) -> Any:
    """A script gets the very text: to its parser, `True` may not be `true`, nor `010` be `10`."""
    value = values.literal(text)
    return value if str(value) == text else values.unquote(text)


def keyed_axes(value: Any, flag: str, literal: Callable[[str], Any] = values.literal) -> dict[str, list[Any]]:
    import msgspec  # Here, since `profkit --help` imports this module.

    axes: dict[str, list[Any]] = {}
    for key, given in _few_pairs(value, flag):
        if isinstance(given, str):
            items = [literal(part) for part in values.split_values(given, f"{flag} {key}")]
        else:
            items = _as_list(given)
        limits.check_size(items, f"{flag} {key}")
        if not items:
            raise ProfkitError(f"{flag} {key} needs a value.")
        if flag == "--env":
            if "=" in key or "\0" in f"{key}{''.join(map(str, items))}":
                raise ProfkitError(f"{key!r} cannot be set as an environment variable.")
            items = [str(item).lower() if isinstance(item, bool) else str(item) for item in items]
            if any(len(f"{key}={item}".encode(errors="replace")) > limits.MAX_VARIABLE_BYTES for item in items):
                hint = "Put it into a file, and give its path."
                raise ProfkitError(f"--env {key} is longer than {limits.MAX_VARIABLE_BYTES:,} bytes.", hint)
        try:
            items = msgspec.msgpack.decode(msgspec.msgpack.encode(items))
        except (TypeError, OverflowError, UnicodeError):
            hint = "Use numbers, booleans, text and lists, and build the rest inside your function."
            raise ProfkitError(f"{flag} {key} has a value that cannot be stored.", hint) from None
        axes.setdefault(values.fold(key) if flag == "--set" else key, []).extend(items)
    return axes


def pairs(value: Any, flag: str) -> dict[str, str]:
    return {key: str(text) for key, text in _few_pairs(value or [], flag)}


def tags(value: Any, flag: str) -> dict[str, str]:
    from profiler_kit.core.secrets import Secrets  # It imports msgspec.

    return Secrets().hide_values(pairs(value, flag))


def baseline(value: Any, flag: str, literal: Callable[[str], Any] = values.literal) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        value = names(value, flag)
    chosen = {}
    for key, item in _few_pairs(value, flag):
        if (name := values.fold(key)) in AXES:
            chosen[name] = axis(item, f"--{name}", AXES[name].read)[0]
        else:
            chosen[key] = literal(item) if isinstance(item, str) else item
    return chosen


def pythons(value: Any, flag: str) -> dict[str, str]:
    """`PATH` is for every framework, and `FRAMEWORK=PATH` for one."""
    items = [f"{key}={path}" for key, path in value.items()] if isinstance(value, Mapping) else _as_list(value)
    for_all: dict[str, str] = {}
    named = {}
    for item in (one_text(item, flag) for item in items):
        found = re.fullmatch(r"([\w-]+)=(.+)", item)
        path = os.path.expanduser(found[2] if found else item)
        path = os.path.join(path, "bin", "python") if os.path.isdir(path) else shutil.which(path) or path
        path = os.path.abspath(path)  # Not resolved: a virtual environment's Python is a link out of it.
        if found:
            named[AXES["framework"].read(found[1], "--framework")] = path
        else:
            for_all = dict.fromkeys(FRAMEWORKS, path)
    return for_all | named


def functions(value: Any, flag: str) -> list[str]:
    found = [name.removesuffix("()") for name in names(value, flag) if name]
    if not found or not all(part.isidentifier() for name in found for part in name.split(".")):
        raise ProfkitError(
            f"{flag} takes a function's name, not {value!r}.", "Write it like get_batch or Class.method."
        )
    return found


def function(value: Any, flag: str) -> str:
    if len(found := functions(value, flag)) > 1:
        raise ProfkitError(f"{flag} takes one function.", "Name the one that takes a whole step.")
    return found[0]
