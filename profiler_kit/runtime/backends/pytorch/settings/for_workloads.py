"""Apply a config's settings to a workload, verify them, and write their recipe."""

from typing import Any

import torch
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.core.messages import Effects
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.backends.pytorch.settings import denormals, precision, switches, table
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.setting import Parts
from profiler_kit.runtime.backends.pytorch.workloads import forward_of


def check_supported(config: Config) -> None:
    checks.check_supported(config)
    checks.check_axes(config, table.SETTINGS)
    for setting in table.SETTINGS.values():
        setting.check(config)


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
    """Apply the settings to the model, in place."""
    parts = Parts(model)
    for setting in table.SETTINGS.values():
        if setting.apply_to_model:
            setting.apply_to_model(config, parts)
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
    """The recipe: what applies the config in a training loop of the user's own."""
    recipe = Recipe(model, optimizer=optimizer)
    for setting in table.SETTINGS.values():
        setting.write(config, recipe)
    precision.write_passes(config, recipe)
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
    for name, setting in table.SETTINGS.items():
        observations += [checks.no_effect(name, reason) for reason in setting.verify(config, facts)]
    return Effects(facts, observations, counts.flops or None, sorted(counts.left_out), denormals.environment())
