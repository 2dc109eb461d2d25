"""`--deterministic-fill off`: deterministic mode does not fill each new tensor with NaN."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.utils.deterministic

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "Code that reads an empty tensor will then get whatever was in memory."


def apply(config: Config) -> None:
    if config.deterministic_fill:
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if not config.deterministic_fill:
        return
    if not torch.are_deterministic_algorithms_enabled():
        yield "--deterministic-fill off changed nothing: deterministic mode is not on."
    elif torch.utils.deterministic.fill_uninitialized_memory:  # type: ignore[attr-defined]
        yield "--deterministic-fill off was asked for, but the code switches the fill on again."


def write(config: Config, recipe: Recipe) -> None:
    if config.deterministic_fill:
        recipe.before += [f"# {CATCH}", "torch.utils.deterministic.fill_uninitialized_memory = False"]


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    options: Any = torch.utils.deterministic
    before = options.fill_uninitialized_memory
    apply(config)
    yield
    options.fill_uninitialized_memory = before


SETTING = TorchSetting(apply_to_process=apply, verify=verify, write=write, switch=switch)
