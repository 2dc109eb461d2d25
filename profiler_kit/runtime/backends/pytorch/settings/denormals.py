"""`--flush-denormal`: whether the CPU treats denormal numbers as zero."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

_OMP_PAUSE_HARD = 2
_GRAIN = 32_768
"""The fewest elements for which torch gives a thread work."""


def apply(config: Config) -> None:
    if config.flush_denormal is None:
        return
    if not torch.set_flush_denormal(wanted := config.flush_denormal == "on") and wanted:
        raise Unsupported("This CPU cannot flush denormal numbers.")
    # The mode is each thread's own, and is inherited as it starts. So OpenMP's threads must start anew.
    if end_threads := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        end_threads(_OMP_PAUSE_HARD)


def _flushes_denormals() -> bool | str:
    """Whether denormals are flushed, tried in every thread. They are made from bits, which no mode changes."""
    bits = torch.ones(_GRAIN * torch.get_num_threads(), dtype=torch.int32, device="cpu")
    bits.view(torch.float32).mul_(2)
    return not bits.any() or (False if bits.all() else "in some threads")


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if config.flush_denormal and config.device != "cpu":
        yield "--flush-denormal applies to the CPU only, and the step runs on a GPU."
    elif config.flush_denormal and (found := _flushes_denormals()) is not (config.flush_denormal == "on"):
        words = {True: "flushed", False: "not flushed"}.get(found, f"flushed {found}")  # type: ignore[arg-type]
        yield f"--flush-denormal {config.flush_denormal} was asked for, but denormal numbers are {words}."


def write(config: Config, recipe: Recipe) -> None:
    if config.flush_denormal:
        recipe.before.append(
            f"torch.set_flush_denormal({config.flush_denormal == 'on'})  # before any other torch call"
        )


def environment() -> dict[str, Any]:
    return {"flush_denormal": _flushes_denormals()}


SETTING = TorchSetting(apply_to_process=apply, verify=verify, write=write)
