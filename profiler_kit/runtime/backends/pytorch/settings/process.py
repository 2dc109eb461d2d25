"""The transforms that hold for a whole process. Keras on torch has them too."""

import ctypes
from collections.abc import Iterator
from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings import switches
from profiler_kit.runtime.backends.pytorch.settings.targets import Recipe, Transform

_OMP_PAUSE_HARD = 2
_GRAIN = 32_768
"""The fewest elements for which torch gives a thread work."""


def _verify_knobs(config: Config, facts: Facts) -> Iterator[str]:
    device, state = torch.device(config.device), facts.switches
    given = switches.given(config)
    for name, value in switches.wanted(config).items():
        if state[name] != value:
            yield f"{name} was set to {value}, but the model's code changed it to {state[name]}."
        elif name not in given:
            continue
        elif switches.KNOBS[name].cuda_only and device.type != "cuda":
            yield f"{name} changed nothing: it applies to NVIDIA GPUs only."
        elif name == "mkldnn.enabled" and device.type != "cpu":
            yield f"{name} changed nothing: it applies to CPUs only."
        elif value in ("high", "medium") and not switches.narrow_matmul_exists(device, value):
            yield f"{name}={value} changed nothing: this device lacks the arithmetic that it allows."


def _verify_threads(config: Config, facts: Facts) -> Iterator[str]:
    if facts.threads != config.threads:
        yield f"{config.threads} threads were asked for, but the model's code set {facts.threads}."


def _flush_denormal(config: Config, _: None) -> None:
    if config.flush_denormal is None:
        return
    if not torch.set_flush_denormal(wanted := config.flush_denormal == "on") and wanted:
        raise Unsupported("This CPU cannot flush denormal numbers.")
    # The mode is each thread's own, and is inherited as it starts. So OpenMP's threads must start anew.
    if end_threads := getattr(ctypes.CDLL(None), "omp_pause_resource_all", None):
        end_threads(_OMP_PAUSE_HARD)


def _flushes_denormals() -> bool | str:
    """Tried on enough of them to reach every thread. They are made from bits, which no mode changes."""
    bits = torch.ones(_GRAIN * torch.get_num_threads(), dtype=torch.int32, device="cpu")
    bits.view(torch.float32).mul_(2)
    return not bits.any() or (False if bits.all() else "in some threads")


def _verify_flush_denormal(config: Config, facts: Facts) -> Iterator[str]:
    if config.flush_denormal and config.device != "cpu":
        yield "--flush-denormal applies to the CPU only, and the step runs on a GPU."
    elif config.flush_denormal and (found := _flushes_denormals()) is not (config.flush_denormal == "on"):
        words = {True: "flushed", False: "not flushed"}.get(found, f"flushed {found}")  # type: ignore[arg-type]
        yield f"--flush-denormal {config.flush_denormal} was asked for, but denormal numbers are {words}."


def _write_flush_denormal(config: Config, recipe: Recipe) -> None:
    if config.flush_denormal:
        recipe.before.append(
            f"torch.set_flush_denormal({config.flush_denormal == 'on'})  # before any other torch call"
        )


TRANSFORMS = {
    "flush_denormal": Transform(_flush_denormal, _verify_flush_denormal, _write_flush_denormal, _flushes_denormals),
    "set": Transform(
        lambda config, _: switches.apply(switches.wanted(config)),
        _verify_knobs,
        lambda config, recipe: recipe.before.extend(switches.lines(config)),
    ),
    "threads": Transform(lambda config, _: torch.set_num_threads(config.thread_count), _verify_threads),
}


def apply(config: Config) -> None:
    """Call it after the build, so that the config wins over whatever the model's own code set."""
    for transform in TRANSFORMS.values():
        transform.apply(config, None)


def state() -> dict[str, Any]:
    return {name: transform.state() for name, transform in TRANSFORMS.items() if transform.state}
