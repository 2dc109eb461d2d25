"""What every backend checks: that the model is its own, that the config can work, and that it took effect."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from profiler_kit.core import allocators
from profiler_kit.core.axes import AXES
from profiler_kit.core.config import Config
from profiler_kit.core.errors import NothingTrained, ProfkitError, Unsupported
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.measurement import Observation
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.messages import MemoryRead, Started
from profiler_kit.core.workload import Workload

_IN_EVERY_BACKEND = {
    "model",
    "framework",
    "device",
    "batch_size",
    "precision",
    "memory_format",
    "compile",
    "optimizer",
    "threads",
    "allocator",
}


def model_of(built: Any, config: Config, base: type) -> Any:
    """The model in what a builder returned, which must be a `base`."""
    model = built.model if isinstance(built, Workload) else built
    # The model's own package comes first, which matters since Keras's models on torch are torch modules too.
    known = {framework.models for framework in FRAMEWORKS.values()}
    package = next((top for kind in type(model).__mro__ if (top := kind.__module__.partition(".")[0]) in known), "")
    frameworks = [name for name, framework in FRAMEWORKS.items() if framework.models == package]
    if frameworks and config.framework not in frameworks:
        name = package if package == "torch" else package.capitalize()
        raise ProfkitError(
            f"{config.model} gave a {name} model, and the framework is {config.framework}.",
            f"Give {' or '.join(f'--framework {each}' for each in frameworks)}.",
        )
    if not isinstance(model, base):
        raise ProfkitError(
            f"{config.model} gave a {type(model).__name__}, not a {config.framework} model.",
            f"Return Workload(model=..., batch=...) or a bare {base.__name__}, and check --framework.",
        )
    return model


def no_batch(config: Config) -> ProfkitError:
    return ProfkitError(
        f"{config.model} gave a bare model, so there is no batch to run it on.",
        "Add --input-shape, such as 3,224,224, or return Workload(model=..., batch=...).",
    )


def check_loss(loss: Any, *, is_tensor: bool, has_gradient: bool = True) -> Any:
    if not is_tensor or any(size != 1 for size in loss.shape):
        what = f"a tensor of shape {list(loss.shape)}" if is_tensor else f"a {type(loss).__name__}"
        raise ProfkitError(f"The workload's `loss` gave {what}.", "It must give one number, as a tensor.")
    if not has_gradient:
        raise NothingTrained("The loss depends on no trainable parameter. Look for a detach() or no_grad().")
    return loss


def sum_of(terms: list[Any]) -> Any:
    """The default loss, from a term for each floating output."""
    if not terms:
        raise NothingTrained("The model returned no floating tensor to make a loss from. Give it a `loss`.")
    return sum(terms[1:], terms[0])


def laid_out(shape: tuple[int, ...], config: Config) -> tuple[int, ...]:
    """A batch's shape, from that of one sample with its channels first."""
    last = config.memory_format == "channels_last"
    return (config.samples, *shape[1:], shape[0]) if last else (config.samples, *shape)


def check_supported(config: Config) -> None:
    if config.compile not in (modes := FRAMEWORKS[config.framework].compile_modes):
        raise Unsupported(f"{config.framework} has no compile mode {config.compile}. It has {', '.join(modes)}.")
    if config.framework == "torch":
        return
    if config.ranks > 1:
        raise Unsupported(f"--ranks runs torch's DistributedDataParallel, and the framework is {config.framework}.")
    if config.memory_format == "mkldnn":
        raise Unsupported("The mkldnn layout is torch's own. Try channels_first or channels_last.")
    if (config.optimizer or "").endswith("fused") and not config.inference:
        raise Unsupported(f"{config.framework} has no fused optimizers.")


def check_axes(config: Config, applied: Iterable[str] = ()) -> None:
    """Refuse a config that sets an axis which the backend cannot apply."""
    for name in AXES.keys() - _IN_EVERY_BACKEND - set(applied):
        if getattr(config, name) != getattr(Config(model=""), name):
            raise Unsupported(f"profkit cannot set --{name.replace('_', '-')} in {config.framework}.")


def weights_only(config: Config, parameters: int, gradients: int, optimizer: int) -> MemoryRead:
    """The memory of weights, gradients and optimizer alone, for a framework whose tensors cannot be tracked."""
    memory = TensorMemory(parameters_bytes=parameters, gradients_bytes=gradients, optimizer_bytes=optimizer)
    return MemoryRead(
        memory, f"{config.framework} does not show each tensor, so the peak and activations are not known."
    )


def no_effect(setting: str, reason: str) -> Observation:
    return Observation("setting_had_no_effect", setting, reason)


def allocator(config: Config, started: Started) -> None:
    """Note which allocator this process has, and whether that is the one asked for."""
    started.environment["allocator"] = found = allocators.in_use()
    if config.allocator not in (allocators.DEFAULT, found):
        said = f"--allocator {config.allocator} was asked for, but the process has {found}."
        started.observations.append(no_effect("allocator", f"{said} Look at LD_PRELOAD in your environment."))
    elif config.allocator != allocators.DEFAULT:
        started.recipe = [*allocators.recipe(found), *started.recipe]


def without_effect(config: Config, dtypes: Mapping[str, int], layouts: Mapping[str, int]) -> Iterator[Observation]:
    """The settings that did not take effect. `dtypes` and `layouts` count the heavy operators that ran in each."""
    if dtypes and config.dtype not in dtypes:
        said = f"{config.precision} was asked for, but the step ran in {' and '.join(dtypes)}."
        advice = "Look for a cast or a precision set in the model's code, or a model without matrix products."
        yield no_effect("precision", f"{said} {advice}")
    if layouts and config.memory_format not in layouts:
        yield no_effect(
            "memory_format",
            f"{config.memory_format} was asked for, but every convolution ran in {' and '.join(layouts)}.",
        )
    elif not layouts and config.memory_format != FRAMEWORKS[config.framework].memory_format:
        yield no_effect(
            "memory_format", f"{config.memory_format} changed nothing: the step has no convolution that it applies to."
        )
    if config.inference and config.optimizer:
        yield no_effect("optimizer", f"--optimizer {config.optimizer} changed nothing: inference has no update.")
    if (
        config.device == "cpu"
        and config.precision in ("tf32", "fp32-strict")
        and not FRAMEWORKS[config.framework].on_torch
    ):
        yield no_effect(
            "precision", f"{config.precision} is the same as fp32 here: this device has no TF32 arithmetic."
        )
