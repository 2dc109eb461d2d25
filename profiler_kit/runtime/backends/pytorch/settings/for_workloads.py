"""The transforms that change a workload's model and batch, and the three passes over them: apply, verify, write."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.core.messages import Effects
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import OPTIMIZERS, checks
from profiler_kit.runtime.backends.pytorch import nest, parallel
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.backends.pytorch.settings import (
    checkpointing,
    compile,
    layout,
    loader as workers,
    optimizer as fusing,
    process,
    sharding,
    switches,
)
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts, Recipe, Transform
from profiler_kit.runtime.backends.pytorch.workloads import forward_of, own_optimizer, trainable


def _apply_precision(config: Config, parts: Parts) -> None:
    """Integer tensors, such as token ids, keep their type."""
    dtype = getattr(torch, config.dtype)
    if config.is_mixed:
        parts.autocast = torch.autocast(torch.device(config.device).type, dtype=dtype)
    elif config.precision.endswith("-true"):
        parts.model.to(dtype)
        parts.batch_changes.append(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def _verify_precision(config: Config, facts: Facts) -> Iterator[str]:
    if config.precision in ("tf32", "fp32-strict") and not switches.narrow_matmul_exists(
        torch.device(config.device), "high"
    ):
        yield f"{config.precision} is the same as fp32 here: this device has no TF32 arithmetic."


def _write_precision(config: Config, recipe: Recipe) -> None:
    if config.precision.endswith("-true"):
        recipe.before.append(f"model = model.to(torch.{config.dtype})")
        recipe.each_step.append(f"inputs = inputs.to(torch.{config.dtype})  # floating inputs only")


def _named_optimizer(name: str, own: Any, model: nn.Module) -> Any:
    """Where the workload's is of that class already, it keeps its learning rate and its groups."""
    kind, _, fused = name.partition("-")
    make, rate = getattr(torch.optim, OPTIMIZERS[kind][0]), OPTIMIZERS[kind][1]
    groups, how = trainable(model), {"fused": True if fused else None, "foreach": None}
    if type(own) is make:
        groups, rate = [group | how for group in own.param_groups], own.defaults["lr"]
    try:
        return make(groups, lr=rate, **how)
    except RuntimeError as error:
        raise Unsupported(f"{name} cannot run here: {error}") from error


def optimizer_of(workload: Workload, config: Config, parts: Parts) -> Any:
    is_stale = sharding.is_sharded(config) and isinstance(workload.optimizer, torch.optim.Optimizer)
    optimizer = None if is_stale else own_optimizer(workload, parts.model)
    if config.optimizer and config.optimizer != "fused":
        return _named_optimizer(config.optimizer, optimizer, parts.model)
    if optimizer is None:
        raise Unsupported("FSDP replaces the weights. Give the workload's `optimizer` as a function of them.")
    if config.optimizer == "fused":
        if optimizer.defaults.get("fused") or not fusing.can_fuse(optimizer):
            reason = "is fused already" if optimizer.defaults.get("fused") else "has no fused form"
            raise Unsupported(f"The workload's {type(optimizer).__name__} {reason}.")
        fusing.fuse(optimizer)
    return optimizer


def _write_optimizer(config: Config, recipe: Recipe) -> None:
    if config.optimizer == "fused" and recipe.optimizer:
        recipe.before.append(f"optimizer = torch.optim.{type(recipe.optimizer).__name__}(..., fused=True)")
    elif config.optimizer and not config.inference:
        kind, _, fused = config.optimizer.partition("-")
        name, rate = OPTIMIZERS[kind]
        rate = recipe.optimizer.defaults["lr"] if recipe.optimizer else rate
        recipe.before.append(f"optimizer = torch.optim.{name}(model.parameters(), lr={rate}{fused and ', fused=True'})")


def _verify_accumulate(config: Config, facts: Facts) -> Iterator[str]:
    if config.accumulate > 1 and facts.accumulation != config.accumulate:
        taken = facts.accumulation or 1
        yield f"--accumulate {config.accumulate} was asked for, but an update had {taken} batch(es)."


def _write_accumulate(config: Config, recipe: Recipe) -> None:
    if config.accumulate > 1:
        unsynced = ", all but the last under model.no_sync()" if config.ranks > 1 and config.sharding == "ddp" else ""
        recipe.each_step.append(f"# update after {config.accumulate} batches{unsynced}, each with")
        recipe.each_step.append(f"(loss / {config.accumulate}).backward()")


# In the order in which they are applied. `checks.without_effect` verifies dtypes and layouts for every framework.
TRANSFORMS = {
    "precision": Transform(_apply_precision, _verify_precision, _write_precision),
    "memory_format": Transform(layout.apply, write=layout.write),
    "checkpointing": Transform(checkpointing.apply, checkpointing.verify, checkpointing.write),
    "sharding": Transform(sharding.apply, sharding.verify, sharding.write),
    "accumulate": Transform(lambda config, parts: None, _verify_accumulate, _write_accumulate),  # The loop applies it.
    "optimizer": Transform(lambda config, parts: None, write=_write_optimizer),  # `optimizer_of` applies it.
    # The backend applies it before the build, and the worker verifies it, since only that sees the loader.
    "workers": Transform(lambda config, parts: None, write=workers.write),
    "ranks": Transform(parallel.apply, write=parallel.write),
    "compile": Transform(compile.apply, compile.verify, compile.write),
}


def check_supported(config: Config) -> None:
    checks.check_supported(config)
    checks.check_axes(config, process.TRANSFORMS | TRANSFORMS)
    layout.check_supported(config)
    if config.inference and config.accumulate > 1:
        raise Unsupported("--accumulate is for training: inference has no gradients to add up.")
    on_gpu = config.device.startswith("cuda")
    if on_gpu and config.dtype == "bfloat16" and not torch.cuda.is_bf16_supported(including_emulation=False):
        raise Unsupported("This GPU has no bfloat16 arithmetic. Try fp16.")


def place(workload: Workload, config: Config) -> tuple[nn.Module, Any]:
    """The model and batch on the device, with every lazy parameter made."""
    device = torch.device(config.device)
    model = workload.model.to(device).train(not config.inference)
    # Detached, or an input's gradient would be copied back to the host in every step.
    batch = nest.map_tensors(lambda x: x.detach().to(device).requires_grad_(x.requires_grad), workload.batch)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        with torch.no_grad():
            forward_of(workload, inference=config.inference)(model, batch)
    return model, batch


def convert(model: nn.Module, config: Config) -> Parts:
    """Changes the model in place."""
    parts = Parts(model)
    for transform in TRANSFORMS.values():
        transform.apply(config, parts)
    if parts.wrapped is None:
        parts.wrapped = parts.model
    return parts


def convert_batch(batch: Any, parts: Parts, device: torch.device | None = None) -> Any:
    def change(tensor: torch.Tensor) -> torch.Tensor:
        # As in a good loop, the copy from pinned memory does not hold up the host.
        tensor = tensor.to(device, non_blocking=True) if device else tensor
        for each in parts.batch_changes:
            tensor = each(tensor)
        return tensor

    return nest.map_tensors(change, batch)


def lines(config: Config, model: nn.Module, optimizer: Any = None) -> list[str]:
    """What applies the config in a training loop of the user's own."""
    recipe, device = Recipe(model, optimizer=optimizer), torch.device(config.device).type
    for transform in (process.TRANSFORMS | TRANSFORMS).values():
        transform.write(config, recipe)
    outputs = "model(inputs).to_dense()" if config.memory_format == "mkldnn" else "model(inputs)"
    forward = f"outputs = {outputs}" if config.inference else f"loss = criterion({outputs}, targets)"
    if config.is_mixed:
        recipe.each_step += [f'with torch.autocast("{device}", dtype=torch.{config.dtype}):', f"    {forward}"]
    elif config.memory_format == "mkldnn":
        recipe.each_step.append(forward)
    if config.uses_scaler:
        recipe.before.append(f'scaler = torch.amp.GradScaler("{device}")')
        recipe.each_step += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return recipe.before + (["# in each step:", *recipe.each_step] if recipe.each_step else [])


def verify(config: Config, counts: OperatorCounts, compiler: Compiler, optimizer: Any, seen: Facts) -> Effects:
    if counts.error:
        raise RuntimeError(counts.error)
    facts = seen | Facts(
        operators=counts.operators(),
        compiler=compiler if config.compile != "off" or compiler.graphs or compiler.graph_breaks else Compiler(),
        threads=torch.get_num_threads(),
        optimizer=optimizer and type(optimizer).__name__,
        fused=optimizer and bool(optimizer.defaults.get("fused")),
        loss_scaling=config.uses_scaler,
        switches=switches.read(),
    )
    observations = list(checks.without_effect(config, facts.operators.dtypes or {}, counts.layouts))
    for name, transform in (TRANSFORMS | process.TRANSFORMS).items():
        observations += [checks.no_effect(name, reason) for reason in transform.verify(config, facts)]
    return Effects(facts, observations, counts.flops or None, sorted(counts.left_out), process.state())
