"""A run's secrets were never stored, so resuming it takes them from the environment."""

import os
from collections.abc import Callable
from typing import Any

from profiler_kit.core import secrets, shell
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.launch_env import ARGV


def with_secrets(config: Config, read_arg: Callable[[str], Any]) -> Config:
    changes = {}
    for name, stored in config.settings().items():
        kind, _, key = name.partition(".")
        if key and name != f"arg.{ARGV}" and (variable := secrets.variable_for(key, stored)):
            text = _variable(variable, f"The value of {key}")
            changes[name] = read_arg(text) if kind == "arg" else text
    return config.with_settings(changes)


def arguments_with_secrets(stored: list[str]) -> list[str]:
    arguments = secrets.with_variables(stored)
    for place, argument in enumerate(arguments):
        for name in shell.variables_in(argument):
            _variable(name, f"The *** in `{' '.join(stored[max(0, place - 1) : place + 1])}`")
    return list(map(shell.expand, arguments))


def _variable(name: str, what: str) -> str:
    if name not in os.environ:
        hint = f"Set the environment variable {name} to it, and resume again."
        raise ProfkitError(f"{what} is a secret, and was not stored.", hint)
    return os.environ[name]
