"""Check the options of a run, whether they come from the command line, Python or a file."""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from profiler_kit.core import limits, values
from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.config import MIN_ROUNDS, Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.secrets import Secrets
from profiler_kit.core.values import Reader, count, one_text


@dataclass(frozen=True)
class ScriptCall:
    """A script as the user would start it."""

    target: str
    arguments: list[str]
    module: bool = False


@dataclass(frozen=True, kw_only=True)
class Study:
    """Axes to multiply out, and how to measure the product."""

    name: str | None = None
    axes: dict[str, list[Any]]
    """Values by flat name, such as `precision` or `arg.depth`."""

    fixed: dict[str, Any] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    baseline: dict[str, Any] = field(default_factory=dict)
    against: str | None = None
    script: ScriptCall | None = None


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """What holds for a whole run: where it is measured and stored, and its name."""

    runs_dir: Path = Path("profkit-runs")
    name: str | None = None
    tag: dict[str, str] = field(default_factory=dict)
    mlflow: bool = True
    tracking_uri: str | None = None
    experiment: str | None = None
    ray: str | None = None


def _shape(value: Any, flag: str) -> tuple[int, ...]:
    sizes = value if isinstance(value, list | tuple) else re.split(r"[,xX]", str(value).strip("[]() "))
    return tuple(values.whole_number(size, f"Each size in {flag}", least=1) for size in sizes or [""])


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _is_as_is(value: Any) -> bool:
    return isinstance(value, str) and values.fold(value).replace(" ", "_") in ("as_is", "asis")


def _axis(read: Reader) -> Reader:
    def read_all(value: Any, flag: str) -> list[Any]:
        parts = [
            part
            for item in _as_list(value)
            for part in (values.split_values(item, flag) if isinstance(item, str) else [item])
            if part != ""
        ]
        if not parts:
            raise ProfkitError(f"{flag} needs a value.")
        return [AS_IS if _is_as_is(part) else read(part, flag) for part in parts]

    return read_all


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


def _as_typed(text: str) -> Any:
    """A script gets the very text: to its parser, `True` may not be `true`, nor `010` be `10`."""
    value = values.literal(text)
    return value if str(value) == text else values.unquote(text)


def _keyed_axes(value: Any, flag: str, literal: Callable[[str], Any] = values.literal) -> dict[str, list[Any]]:
    axes: dict[str, list[Any]] = {}
    for key, given in _few_pairs(value, flag):
        if isinstance(given, str):
            read = values.unquote if flag == "--env" else literal
            items = [read(part) for part in values.split_values(given, f"{flag} {key}")]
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


def read_pairs(value: Any, flag: str) -> dict[str, str]:
    return {key: str(text) for key, text in _few_pairs(value or [], flag)}


def _tags(value: Any, flag: str) -> dict[str, str]:
    return Secrets().hide_values(read_pairs(value, flag))


def _baseline(value: Any, flag: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        value = [part for item in _as_list(value) for part in values.split_list(str(item))]
    chosen = {}
    for key, item in _few_pairs(value, flag):
        if (name := values.fold(key)) in AXES:
            chosen[name] = _axis(AXES[name].read)(item, f"--{name}")[0]
        else:
            chosen[key] = values.literal(item) if isinstance(item, str) else item
    return chosen


def _pythons(value: Any, flag: str) -> dict[str, str]:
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


def _functions(value: Any, flag: str) -> list[str]:
    names = [name.removesuffix("()") for item in _as_list(value) for name in values.split_list(str(item)) if name]
    if not names or not all(part.isidentifier() for name in names for part in name.split(".")):
        raise ProfkitError(
            f"{flag} takes a function's name, not {value!r}.", "Write it like get_batch or Class.method."
        )
    return names


def _function(value: Any, flag: str) -> str:
    if len(names := _functions(value, flag)) > 1:
        raise ProfkitError(f"{flag} takes one function.", "Name the one that takes a whole step.")
    return names[0]


KEYED_AXES = ("arg", "set", "env")
_FIXED: dict[str, Reader] = {
    "inference": values.boolean,
    "input_shape": _shape,
    "loss_scaling": values.boolean,
    "seed": count(0, 2**32 - 1),
}
_PLAN: dict[str, Reader] = {
    "time": values.seconds,
    "steps": count(1),
    "warmup": count(0),
    "rounds": count(1),
    "timeout": values.seconds,
    "trace": values.boolean,
    "trace_steps": count(1),
    "with_stack": values.boolean,
    "numerics": values.boolean,
    "tolerance": values.percentage,
    "fail_slower": values.percentage,
    "memory_limit": values.byte_size,
    "spawn": values.boolean,
    "python": _pythons,
    "data_fn": _functions,
    "step_fn": _function,
    "allow_writes": values.boolean,
    "allow_uploads": values.boolean,
    "peak_flops": partial(values.rate, unit="flop"),
    "peak_bandwidth": partial(values.rate, unit="b"),
}
_PLAN_FIELDS = {"time": "time_s", "timeout": "timeout_s", "memory_limit": "memory_limit_bytes"}
RUN_OPTIONS: dict[str, Reader] = {
    "runs_dir": lambda value, flag: Path(one_text(value, flag)).expanduser(),
    "name": one_text,
    "tag": _tags,
    "mlflow": values.boolean,
    "tracking_uri": one_text,
    "experiment": one_text,
    "ray": one_text,
}
OUTPUT: dict[str, Reader] = {"format": one_text, "output": one_text}
_READERS: dict[str, Reader] = {
    **{name: _axis(axis.read) for name, axis in AXES.items()},
    **dict.fromkeys(KEYED_AXES, _keyed_axes),
    **_FIXED,
    **_PLAN,
    **RUN_OPTIONS,
    **OUTPUT,
    "channels_last": values.boolean,
    "baseline": _baseline,
    "against": one_text,
}
_NEGATED = ("no_trace", "no_mlflow", "no_loss_scaling", "no_numerics")
_PLURALS = {"args": "arg", "tags": "tag", "models": "model"}


def read_options(given: Mapping[str, Any], *, for_script: bool = False) -> dict[str, Any]:
    """Checked values under their canonical names. None means not given."""
    options: dict[str, Any] = {}
    for key, value in given.items():
        name = values.pick(_PLURALS.get(values.fold(key), key), [*_READERS, *_NEGATED], "option")
        if value is None:
            continue
        flag = "--" + name.replace("_", "-")
        limits.check_size(value, flag)
        if name not in (*AXES, *KEYED_AXES, "input_shape") and isinstance(value, list) and len(value) == 1:
            value = value[0]
        if name in _NEGATED:
            name, value = name.removeprefix("no_"), not values.boolean(value, flag)
        if name in options:
            raise ProfkitError(f"The option {name} is given twice.", "Keep one, with a list of values.")
        read = partial(_keyed_axes, literal=_as_typed) if for_script and name == "arg" else _READERS[name]
        options[name] = read(value, flag)
    if options.pop("channels_last", False) and "channels_last" not in options.setdefault("memory_format", []):
        options["memory_format"].append("channels_last")
    return options


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` wins, key by key for the options that have keys."""
    keyed = {name: base[name] | over[name] for name in (*KEYED_AXES, "tag") if name in base and name in over}
    return base | over | keyed


def run_options_of(options: dict[str, Any]) -> RunOptions:
    return RunOptions(**{name: options[name] for name in RUN_OPTIONS if name in options})


def plan_of(options: dict[str, Any]) -> Plan:
    return Plan(**{_PLAN_FIELDS.get(key, key): options[key] for key in _PLAN if key in options})


def check_for_script(options: dict[str, Any]) -> None:
    for name, axis in AXES.items():
        flag = "--" + name.replace("_", "-")
        if name in options and not axis.for_scripts:
            raise ProfkitError(f"A script takes no {flag}.", axis.instead)
        for value in options.get(name, []) if isinstance(axis.for_scripts, tuple) else ():
            if value not in (choices := (AS_IS, *axis.for_scripts)):  # type: ignore[misc]
                hint = f"Choose from {', '.join(choices)}, or vary an option of the script's own with --arg."
                raise ProfkitError(f"{flag} {value} cannot be applied to a script from outside.", hint)
    if "input_shape" in options:
        raise ProfkitError("A script takes no --input-shape.", "Vary the script's own option with --arg.")
    if "ray" in options:
        raise ProfkitError("A script cannot be measured on a Ray cluster.", "Run profkit on the node itself.")


def _check_for_model(options: dict[str, Any]) -> None:
    if unused := [name for name in ("data_fn", "step_fn", "allow_writes", "allow_uploads") if options.get(name)]:
        raise ProfkitError(f"--{unused[0].replace('_', '-')} is for a script.", "Write `profkit run ... train.py`.")


def study_of(options: dict[str, Any], name: str | None = None, script: ScriptCall | None = None) -> Study:
    if script:
        check_for_script(options)
        options = options | {"model": [script.target]}
    else:
        _check_for_model(options)
    if "model" not in options:
        where = f"Study {name!r} names no model." if name else "No model was given."
        raise ProfkitError(where, "Give a script, or try --model unet; `profkit models` lists the others.")
    axes = {axis: options[axis] for axis in AXES if axis in options}
    for kind in KEYED_AXES:
        axes |= {f"{kind}.{key}": items for key, items in options.get(kind, {}).items()}
    plan = plan_of(options)
    if plan.fail_slower is not None and plan.rounds is not None and plan.rounds < MIN_ROUNDS:
        raise ProfkitError(
            f"--fail-slower cannot judge {plan.rounds} round(s).", f"Give --rounds {MIN_ROUNDS} or more."
        )
    return Study(
        name=name,
        axes=axes,
        fixed={key: options[key] for key in _FIXED if key in options},
        plan=plan,
        baseline=options.get("baseline", {}),
        against=options.get("against"),
        script=script,
    )
