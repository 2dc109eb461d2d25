"""Turn options, and a TOML file of them, into the studies of one run."""

import io
import json
import math
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from profiler_kit.core import catalog, limits, values
from profiler_kit.core.axes import AXES
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.measure.request.options import (
    KEYED_AXES,
    OUTPUT,
    RUN_OPTIONS,
    RunOptions,
    ScriptCall,
    Study,
    merge,
    read_options,
    run_options_of,
    study_of,
)

MAX_FILE_BYTES = 1_000_000
MAX_CONFIGS = 1_000
SEARCH_S = 300.0
PREDICTED = (*AXES, *KEYED_AXES, "channels_last", "inference", "input_shape", "seed", "python", "timeout")
"""The options of `memory`."""

_LONG_KEY = re.compile(
    rf"""(?<![\w\\-])(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{limits.MAX_DEPTH}}}"""
)
"""tomllib takes quadratic time in the number of a key's parts."""


@dataclass(frozen=True)
class Request:
    """All that one invocation asks for."""

    studies: list[Study]
    options: RunOptions
    format: str | None = None
    output: str | None = None


def read_request(
    given: Mapping[str, Any],
    file: str | os.PathLike[str] | None = None,
    only: list[str] | str | None = None,
    script: ScriptCall | None = None,
) -> Request:
    """`given` wins over a study's own options, and those over the file's defaults."""
    own_options = read_options(given, for_script=bool(script))
    defaults, named = _read_file(Path(file).expanduser()) if file else ({}, {})
    if only:
        if not named:
            raise ProfkitError("--study needs a --config file that has [study.NAME] tables.")
        wanted = values.split_list(only if isinstance(only, str) else ",".join(only))
        named = {name: named[name] for name in (values.pick(name, named, "study") for name in wanted)}
    shared = merge(defaults, own_options)
    studies = [study_of(merge(merge(defaults, own), own_options), name, script) for name, own in named.items()]
    studies = studies or [study_of(shared, None, script)]
    if (count := sum(map(count_configs, studies))) > MAX_CONFIGS:
        said = f"{count:,}" if count < 10**12 else "trillions of"
        raise ProfkitError(
            f"That is {said} configs, and a run takes at most {MAX_CONFIGS:,}.",
            "Every axis multiplies the count: shorten a list, or split the run.",
        )
    return Request(studies, run_options_of(shared), shared.get("format"), shared.get("output"))


def read_search(given: Mapping[str, Any], script: ScriptCall | None = None, *, exact: bool = False) -> Request:
    """The request of `tune`, whose `time` is for the whole search."""
    named = read_options(given, for_script=bool(script))
    if unused := [name for name in ("rounds", "baseline", "against", "fail_slower") if name in named]:
        raise ProfkitError(f"tune takes no --{unused[0].replace('_', '-')}.", "That is an option of `profkit run`.")
    study = study_of({"time": SEARCH_S} | named, None, script)
    for name in ("model", "framework", "device", "ranks"):
        if len(items := study.axes.get(name, [])) > 1 or (name == "model" and not script and is_all(items[0])):
            raise ProfkitError(f"tune takes one --{name}.", "Tune each in turn, or compare them with `profkit run`.")
    if not script and len(study.axes.get("env.OMP_NUM_THREADS", [])) > 1:
        raise ProfkitError("tune takes one OMP_NUM_THREADS.", "Give the list to --threads.")
    if "max" in study.axes.get("batch_size", []):
        raise ProfkitError("tune takes no --batch-size max.", "`profkit run -b max` finds it. Then give it in a list.")
    if exact and len(study.axes.get("precision", [])) > 1:
        raise ProfkitError("--exact keeps the precision, and --precision has several.", "Leave one of them out.")
    if (count := sum(map(len, study.axes.values()))) > MAX_CONFIGS:
        raise ProfkitError(f"That is {count:,} values, and tune takes at most {MAX_CONFIGS:,}.", "Shorten a list.")
    return Request([study], run_options_of(named), named.get("format"), named.get("output"))


def read_prediction(given: Mapping[str, Any]) -> Study:
    for name in given:
        values.pick({"args": "arg", "models": "model"}.get(name, name), PREDICTED, "option of memory")
    (study,) = read_request(given).studies
    if any(str(model).endswith(".py") for model in study.axes["model"]):
        hint = "Name its builder, as in train.py:build. `profkit watch SCRIPT` measures a script's memory."
        raise ProfkitError("memory takes a model, and no script.", hint)
    if "max" in study.axes.get("batch_size", []):
        raise ProfkitError("memory takes no --batch-size max.", "Give the device's memory, as in --fit 80GB.")
    return study


def is_all(model: object) -> bool:
    return isinstance(model, str) and values.fold(model) == "all"


def count_configs(study: Study) -> int:
    models = (
        1
        if study.script
        else sum(len(catalog.BUILT_IN[DEFAULT_FRAMEWORK]) if is_all(model) else 1 for model in study.axes["model"])
    )
    others = math.prod(len(items) for name, items in study.axes.items() if name != "model")
    return models * others * (2 if study.against else 1)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    document = _parse(path)
    defaults: dict[str, Any] = {}
    named: dict[str, dict[str, Any]] = {}
    top_level = {}
    for key, value in document.items():
        if values.fold(key) in ("default", "defaults") and isinstance(value, dict):
            defaults = merge(defaults, _read_table(value, path, f"[{key}]"))
        elif values.fold(key) in ("study", "studies"):
            for name, table in _study_tables(value, path):
                if name in named:
                    raise ProfkitError(f"{path} has two studies named {name!r}.", "Rename one.")
                if len(named) == MAX_CONFIGS:
                    raise ProfkitError(f"{path} has more than {MAX_CONFIGS:,} studies.", "Split the file.")
                named[name] = _read_table(table, path, f"study {name!r}")
                if shared := [option for option in named[name] if option in RUN_OPTIONS | OUTPUT]:
                    raise ProfkitError(
                        f"{path}, study {name!r}: {shared[0]} applies to the whole run.",
                        "Move it to [defaults].",
                    )
        elif isinstance(value, dict) and not _takes_table(key):
            hint = values.suggest(key, ["defaults", "study"], f"A study is written [study.{key}].")
            raise ProfkitError(f"{path} has an unknown table [{key}].", hint)
        else:
            top_level[key] = value
    return merge(_read_table(top_level, path, None), defaults), named


def _takes_table(key: str) -> bool:
    return values.fold(key) in ("arg", "args", "set", "env", "tag", "tags", "baseline", "python")


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ProfkitError(f"Cannot read {path}: {error.strerror}.", "Check the path after --config.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ProfkitError(f"{path} is over 1 MB.", "--config takes a short TOML file of options.")
    try:
        # Windows editors and PowerShell write byte order marks and UTF-16.
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
        # Text that is copied from a page may have no-break spaces, which nobody can see.
        text = text.replace("\xa0", " ")
        if _LONG_KEY.search(text):
            raise ProfkitError(f"{path} has a key of more than {limits.MAX_DEPTH} parts.", "Shorten it.")
        document = tomllib.loads(text)
    except RecursionError:
        raise limits.too_deep(str(path)) from None
    except UnicodeDecodeError:
        raise ProfkitError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except ValueError as error:
        hint = 'Text needs straight quotes, as in precision = ["fp32", "bf16"], and a key stands once.'
        raise ProfkitError(f"{path} is not valid TOML: {error}.", hint) from None
    limits.check_size(document, str(path))
    return document


def _study_tables(value: Any, path: Path) -> list[tuple[str, dict[str, Any]]]:
    if isinstance(value, dict) and all(isinstance(table, dict) for table in value.values()):
        return list(value.items())
    if isinstance(value, list) and all(isinstance(table, dict) for table in value):
        return [
            (str(table.pop(values.match("name", table) or "name", f"study{number}")), table)
            for number, table in enumerate(value, 1)
        ]
    raise ProfkitError(f"{path} has a study without a name.", "Start each one with [study.NAME].")


def _read_table(table: dict[str, Any], path: Path, where: str | None) -> dict[str, Any]:
    try:
        options = read_options(table)
    except ProfkitError as error:
        raise ProfkitError(f"{path}{f', {where}' if where else ''}: {error.message}", error.hint) from None
    if "model" in options:
        options["model"] = [_beside(path, model) for model in options["model"]]
    return options


def _beside(path: Path, model: str) -> str:
    """A model file that lies beside the config file is found from any folder."""
    file, _, function = model.rpartition(":")
    return f"{path.parent / file}:{function}" if file.endswith(".py") and (path.parent / file).is_file() else model
