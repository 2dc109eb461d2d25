"""`--ranks` and `--sharding`: a workload's model under DistributedDataParallel or FSDP."""

from collections.abc import Iterator

import torch
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.checkpointing import blocks_of
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.setting import Parts, TorchSetting


def is_sharded(config: Config) -> bool:
    return config.sharding == "fsdp" and config.ranks > 1


def _apply_fsdp(config: Config, parts: Parts) -> None:
    if not is_sharded(config):
        return
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if config.device == "cpu" and not hasattr(torch.cpu.Stream, "record_event"):
        raise Unsupported(f"torch {torch.__version__} has no FSDP on a CPU. Upgrade it, or try --sharding ddp.")
    if not all(each.is_contiguous() and each.dim() for each in parts.model.parameters()):
        raise Unsupported("FSDP cannot shard weights in channels_last, or scalar ones. Try --sharding ddp.")
    mesh = init_device_mesh(torch.device(config.device).type, (config.ranks,))
    for module in (*blocks_of(parts.model).values(), parts.model):
        fully_shard(module, mesh=mesh)


def _verify_fsdp(config: Config, facts: Facts) -> Iterator[str]:
    if config.sharding == "fsdp" and not facts.sharded:
        why = "no weight is sharded" if config.ranks > 1 else "it takes --ranks 2 or more"
        yield f"--sharding fsdp changed nothing: {why}."


def _write_fsdp(config: Config, recipe: Recipe) -> None:
    if is_sharded(config):
        kinds = sorted({type(each).__name__.removeprefix("FSDP") for each in blocks_of(recipe.model).values()})
        blocks = [
            f"for block in [m for m in model.modules() if type(m).__name__ in {kinds}]:",
            "    fully_shard(block)",
        ]
        recipe.before += [
            f"# start with torchrun --nproc-per-node {config.ranks}, and shard before making the optimizer",
            "from torch.distributed.fsdp import fully_shard",
            "torch.distributed.init_process_group()",
            *(blocks if kinds else []),
            "fully_shard(model)",
        ]


def _apply_ddp(config: Config, parts: Parts) -> None:
    if config.ranks > 1 and config.sharding == "ddp":
        cards = None if config.device == "cpu" else [torch.device(config.device)]
        parts.wrapped = parts.shared = nn.parallel.DistributedDataParallel(parts.model, device_ids=cards)


def _write_ddp(config: Config, recipe: Recipe) -> None:
    if config.ranks > 1 and config.sharding == "ddp":
        recipe.before += [
            f"# start with torchrun --nproc-per-node {config.ranks}",
            "torch.distributed.init_process_group()",
            "model = torch.nn.parallel.DistributedDataParallel(model)",
        ]


FSDP = TorchSetting(apply_to_model=_apply_fsdp, verify=_verify_fsdp, write=_write_fsdp)
DDP = TorchSetting(apply_to_model=_apply_ddp, write=_write_ddp)
