"""torch's process-wide settings: what `--set` takes, and the TF32 switches behind `--precision`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from profiler_kit.core import values
from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import tracing
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting


@dataclass(frozen=True)
class Switch:
    get: Callable[[], Any]
    set: Callable[[Any], object]
    code: str
    """The line that sets it, with `{}` for the value."""

    choices: tuple[str, ...] = ()
    """Empty for one that is true or false."""

    cuda_only: bool = False


def _attribute(path: str, *, cuda_only: bool = True) -> Switch:
    *parents, name = path.split(".")
    owner = torch.backends
    for parent in parents:
        owner = getattr(owner, parent)
    return Switch(
        lambda: getattr(owner, name),
        lambda value: setattr(owner, name, value),
        f"torch.backends.{path} = {{}}",
        cuda_only=cuda_only,
    )


SWITCHES = {
    "cudnn.benchmark": _attribute("cudnn.benchmark"),
    "cudnn.deterministic": _attribute("cudnn.deterministic"),
    "cudnn.enabled": _attribute("cudnn.enabled"),
    "cudnn.allow_tf32": _attribute("cudnn.allow_tf32"),
    "mkldnn.enabled": _attribute("mkldnn.enabled", cuda_only=False),
    "deterministic": Switch(
        torch.are_deterministic_algorithms_enabled,
        torch.use_deterministic_algorithms,
        "torch.use_deterministic_algorithms({})",
    ),
    "matmul_precision": Switch(
        torch.get_float32_matmul_precision,
        torch.set_float32_matmul_precision,
        "torch.set_float32_matmul_precision({})",
        choices=("highest", "high", "medium"),
    ),
}

STRICT = {"matmul_precision": "highest", "cudnn.allow_tf32": False}
IMPLIED: dict[str, dict[str, Any]] = {
    "fp32-strict": STRICT,
    "tf32": {"matmul_precision": "high", "cudnn.allow_tf32": True},
}


def given(config: Config) -> dict[str, Any]:
    """The config's `--set` values, checked."""
    checked: dict[str, Any] = {}
    for key, value in config.set.items():
        name = values.pick(key, SWITCHES, "--set key")
        choices = SWITCHES[name].choices
        checked[name] = values.pick(value, choices, name) if choices else values.boolean(value, name)
    return checked


def wanted(config: Config) -> dict[str, Any]:
    implied, own = IMPLIED.get(config.precision, {}), given(config)
    for name in implied.keys() & own.keys():
        if implied[name] != own[name]:
            raise Unsupported(f"{config.precision} means {name}={implied[name]}, but --set gives {own[name]}.")
    return implied | own


def apply(settings: dict[str, Any]) -> None:
    # These newer switches, of which transformers sets the first, would hold wherever the older ones turn TF32 off.
    newer: list[Any] = [
        x for x in (torch.backends, torch.backends.cudnn) if getattr(x, "fp32_precision", "none") != "none"
    ]
    if settings.keys() & STRICT.keys() and newer:
        settings = {name: value for name, value in read().items() if name in STRICT} | settings
        for owner in newer:
            owner.fp32_precision = "none"
    for name, value in settings.items():
        SWITCHES[name].set(value)


def write(config: Config, recipe: Recipe) -> None:
    recipe.before += [SWITCHES[name].code.format(repr(value)) for name, value in wanted(config).items()]


def verify(config: Config, facts: Facts) -> Iterator[str]:
    device, state = torch.device(config.device), facts.switches
    for name, value in wanted(config).items():
        if state[name] != value:
            yield f"{name} was set to {value}, but the model's code changed it to {state[name]}."
        elif name not in given(config):
            continue
        elif SWITCHES[name].cuda_only and device.type != "cuda":
            yield f"{name} changed nothing: it applies to NVIDIA GPUs only."
        elif name == "mkldnn.enabled" and device.type != "cpu":
            yield f"{name} changed nothing: it applies to CPUs only."
        elif value in ("high", "medium") and not narrow_matmul_exists(device, value):
            yield f"{name}={value} changed nothing: this device lacks the arithmetic that it allows."


def read() -> dict[str, Any]:
    state = {}
    for name, switch in SWITCHES.items():
        try:
            state[name] = switch.get()
        except RuntimeError:
            # torch refuses to read the TF32 switches once user code has used their newer form.
            backends: Any = torch.backends
            if name == "matmul_precision":
                state[name] = "high" if backends.cuda.matmul.fp32_precision == "tf32" else "highest"
            else:
                state[name] = "tf32" in (backends.cudnn.conv.fp32_precision, backends.cudnn.rnn.fp32_precision)
    return state


def narrow_matmul_exists(device: torch.device, level: str) -> bool:
    """Whether this device has the arithmetic that a matmul precision of `high` or `medium` allows."""
    if device.type == "cuda" and torch.version.hip:  # AMD's capability numbers mean something else.
        return bool(torch.cuda.get_device_properties(device).gcnArchName.startswith(("gfx94", "gfx95")))
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    if device.type != "cpu":
        return False
    supported = getattr(torch.cpu, "_is_avx512_bf16_supported" if level == "medium" else "_is_amx_fp16_supported", None)
    return bool(supported and supported())


@contextmanager
def switched(settings: dict[str, Any]) -> Iterator[None]:
    before = {name: value for name, value in read().items() if name in settings}
    apply(settings)
    yield
    apply(before)


def can_switch(config: Config, running: Running) -> bool:
    now, settings = read(), wanted(config)
    # cuDNN keeps the kernel that it first chose for each convolution, whether or not it searched for it.
    searches_otherwise = settings.get("cudnn.benchmark", now["cudnn.benchmark"]) != now["cudnn.benchmark"]
    return not (searches_otherwise or tracing.graphs() or any(verify(config, Facts(switches=now | settings))))


SETTING = TorchSetting(
    apply_to_process=lambda config: apply(wanted(config)),
    verify=verify,
    write=write,
    switch=lambda config, running: switched(given(config)),
    can_switch=lambda config, running: running.config.set.keys() <= config.set.keys() and can_switch(config, running),
)
