"""What checked options become: studies, and what holds for the whole run."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.config import MIN_ROUNDS, Plan, ScriptKind
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.options import flag_of, going_to, options_of


@dataclass(frozen=True)
class ScriptCall:
    """A script as the user would start it: a Python file, a module, or any command."""

    target: str
    arguments: list[str]
    module: bool = False

    @property
    def kind(self) -> ScriptKind:
        """As in a shell, a program is on the PATH or is named with a slash. Python runs any other file."""
        target = self.target
        if self.module:
            return "module"
        if target.endswith(".py") or os.path.isfile(os.path.join(target, "__main__.py")):
            return "file"
        is_program = target.endswith(".sh") or ("/" in target and os.access(target, os.X_OK))
        return "file" if os.path.isfile(target) and not is_program else "command"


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


KEYED_AXES = [name for name, row in options_of("run").items() if row.goes_to == "keyed_axes"]


def merge(base: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """`over` wins, key by key for the options that have keys."""
    keyed = {name: base[name] | over[name] for name in (*KEYED_AXES, "tag") if name in base and name in over}
    return base | over | keyed


def axes_of(options: dict[str, Any]) -> dict[str, list[Any]]:
    """By flat name, the one that varies slowest first."""
    keyed = {f"{kind}.{key}": items for kind in KEYED_AXES for key, items in options.get(kind, {}).items()}
    return {name: options[name] for name in AXES if name in options} | keyed


def check_for_script(options: dict[str, Any]) -> None:
    for name, axis in AXES.items():
        flag = flag_of(name)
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
    if unused := [name for name, row in options_of("run").items() if row.needs_script and options.get(name)]:
        raise ProfkitError(f"{flag_of(unused[0])} is for a script.", "Write `profkit run ... train.py`.")


def study_of(options: dict[str, Any], name: str | None = None, script: ScriptCall | None = None) -> Study:
    if script:
        check_for_script(options)
        options = options | {"model": [script.target]}
    else:
        _check_for_model(options)
    if "model" not in options:
        where = f"Study {name!r} names no model." if name else "No model was given."
        raise ProfkitError(where, "Give a script, or try --model unet; `profkit models` lists the others.")
    plan = Plan(**going_to("plan", options), default_time="time" not in options)
    if plan.fail_slower is not None and plan.rounds is not None and plan.rounds < MIN_ROUNDS:
        raise ProfkitError(
            f"--fail-slower cannot judge {plan.rounds} round(s).", f"Give --rounds {MIN_ROUNDS} or more."
        )
    return Study(
        name=name,
        axes=axes_of(options),
        fixed=going_to("config", options),
        plan=plan,
        baseline=options.get("baseline", {}),
        against=options.get("against"),
        script=script,
    )
