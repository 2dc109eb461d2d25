"""Turn options, and a TOML file of them, into the studies of one run."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from profiler_kit.core import catalog, values
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.options import going_to, read_option, read_options
from profiler_kit.measure.request.study import RunOptions, ScriptCall, Study, merge, study_of
from profiler_kit.measure.request.study_file import read_study_file

MAX_CONFIGS = 1_000
SEARCH_S = 300.0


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
    own_options = read_options("run", given, for_script=bool(script))
    defaults, named = read_study_file(read_option("run", "config", file), for_script=bool(script)) if file else ({}, {})
    if only:
        if not named:
            raise ProfkitError("--study needs a --config file that has [study.NAME] tables.")
        wanted = read_option("run", "study", only)
        named = {name: named[name] for name in (values.pick(name, named, "study") for name in wanted)}
    shared = merge(defaults, own_options)
    studies = [study_of(merge(merge(defaults, own), own_options), name, script) for name, own in named.items()]
    studies = studies or [study_of(shared, None, script)]
    _check_count(studies)
    return Request(studies, RunOptions(**going_to("run", shared)), **going_to("output", shared))


def read_search(given: Mapping[str, Any], script: ScriptCall | None = None, *, exact: bool = False) -> Request:
    """The request of `tune`, whose `time` is for the whole search."""
    named = read_options("tune", given, for_script=bool(script))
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
    return Request([study], RunOptions(**going_to("run", named)), **going_to("output", named))


def read_prediction(given: Mapping[str, Any]) -> Study:
    study = study_of(read_options("memory", given))
    _check_count([study])
    if any(str(model).endswith(".py") for model in study.axes["model"]):
        hint = "Name its builder, as in train.py:build. `profkit watch SCRIPT` measures a script's memory."
        raise ProfkitError("memory takes a model, and no script.", hint)
    if "max" in study.axes.get("batch_size", []):
        raise ProfkitError("memory takes no --batch-size max.", "Give the device's memory, as in --fit 80GB.")
    return study


def is_all(model: object) -> bool:
    return isinstance(model, str) and values.fold(model) == "all"


def _check_count(studies: list[Study]) -> None:
    if (count := sum(map(count_configs, studies))) > MAX_CONFIGS:
        said = f"{count:,}" if count < 10**12 else "trillions of"
        raise ProfkitError(
            f"That is {said} configs, and a run takes at most {MAX_CONFIGS:,}.",
            "Every axis multiplies the count: shorten a list, or split the run.",
        )


def count_configs(study: Study) -> int:
    models = sum(len(catalog.BUILT_IN[DEFAULT_FRAMEWORK]) if is_all(model) else 1 for model in study.axes["model"])
    others = math.prod(len(items) for name, items in study.axes.items() if name != "model")
    return models * others * (2 if study.against else 1)
