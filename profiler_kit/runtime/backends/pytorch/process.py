"""The transforms that hold for a whole process. Keras on torch has them too."""

from collections.abc import Iterator
from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import knobs
from profiler_kit.runtime.backends.pytorch.transform import Transform


def _verify_knobs(config: Config, state: dict[str, Any]) -> Iterator[str]:
    device = torch.device(config.device)
    given = knobs.given(config)
    for name, value in knobs.wanted(config).items():
        if state[name] is not None and state[name] != value:
            yield f"{name} was set to {value}, but the model's code changed it to {state[name]}."
        elif name not in given:
            continue
        elif knobs.KNOBS[name].cuda_only and device.type != "cuda":
            yield f"{name} changed nothing: it applies to NVIDIA GPUs only."
        elif name == "mkldnn.enabled" and device.type != "cpu":
            yield f"{name} changed nothing: it applies to CPUs only."
        elif value in ("high", "medium") and not knobs.narrow_matmul_exists(device, value):
            yield f"{name}={value} changed nothing: this device lacks the arithmetic that it allows."


def _verify_threads(config: Config, applied: dict[str, Any]) -> Iterator[str]:
    if applied["threads"] != config.threads:
        yield f"{config.threads} threads were asked for, but the model's code set {applied['threads']}."


TRANSFORMS = {
    "set": Transform(
        lambda config, _: knobs.apply(knobs.wanted(config)),
        _verify_knobs,
        lambda config, recipe: recipe.before.extend(knobs.lines(config)),
    ),
    "threads": Transform(lambda config, _: torch.set_num_threads(config.threads), _verify_threads),
}


def apply(config: Config) -> None:
    """Call it after the build, so that the config wins over whatever the model's own code set."""
    for transform in TRANSFORMS.values():
        transform.apply(config, None)


def state() -> dict[str, Any]:
    return {name: transform.state() for name, transform in TRANSFORMS.items() if transform.state}
