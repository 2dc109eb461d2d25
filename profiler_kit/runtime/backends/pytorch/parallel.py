"""One rank of a data-parallel trial, and the launching of all of them."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor, nn
from torch.autograd import Variable

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts, Recipe


def check_supported(config: Config) -> None:
    if config.inference:
        raise Unsupported("--ranks is for training: in inference the ranks would have nothing to exchange.")
    if config.device == "mps" or config.memory_format == "mkldnn":
        raise Unsupported("DistributedDataParallel works neither on MPS nor in the mkldnn layout.")


def _first_gpu(config: Config) -> int:
    return torch.device(config.device).index or 0


def launch(ranks: int, folder: str, main: Callable[..., None], *arguments: Any) -> dict[int, int]:
    """Run `main` in each rank under torchrun's agent, and give the exit codes of the ranks that failed.

    The `torchrun` program itself would import torch anew in every trial, and listen on all interfaces.
    """
    from torch.distributed.elastic.agent.server import WorkerSpec
    from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.rendezvous import RendezvousInfo, RendezvousStoreInfo
    from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

    class OneNode(StaticTCPRendezvous):
        def next_rendezvous(self) -> RendezvousInfo:
            return RendezvousInfo(dist.HashStore(), 0, 1, RendezvousStoreInfo("127.0.0.1", 0))

    linux = sys.platform == "linux"
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo" if linux else "lo0")
    spec = WorkerSpec(
        role="profkit",
        local_world_size=ranks,
        rdzv_handler=OneNode("127.0.0.1", 0, 0, 1, "profkit", 60),
        entrypoint=main,
        args=arguments,
        max_restarts=0,
        monitor_interval=0.5,
    )
    outcome = LocalElasticAgent(spec, DefaultLogsSpecs(folder), start_method="fork" if linux else "spawn").run()
    return {rank: failure.exitcode for rank, failure in outcome.failures.items()}


def join(config: Config, rank: int, folder: str) -> Config:
    """Enter the process group, and give the config as this rank runs it."""
    on_cpu = config.device == "cpu"
    device = "cpu" if on_cpu else f"cuda:{_first_gpu(config) + rank}"
    if not on_cpu:
        # Only now: where torch cannot ask NVML, counting starts CUDA, which no fork survives.
        if (needed := _first_gpu(config) + config.ranks) > torch.cuda.device_count():
            raise Unsupported(f"{config.ranks} ranks need {needed} GPUs, and there are {torch.cuda.device_count()}.")
        torch.cuda.set_device(device)
    store = dist.FileStore(os.path.join(folder, "store"), config.ranks)
    dist.init_process_group("gloo" if on_cpu else "nccl", store=store, rank=rank, world_size=config.ranks)
    # Each rank makes a batch of its own. The weights are rank 0's.
    return structs.replace(config, device=device, seed=((config.seed or 0) + rank) % 2**32)


def largest(values: Sequence[float]) -> list[float]:
    """Each value's maximum over the ranks."""
    shared = torch.tensor(values, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def apply(config: Config, parts: Parts) -> None:
    if config.ranks > 1 and config.sharding == "ddp":
        cards = None if config.device == "cpu" else [torch.device(config.device)]
        parts.wrapped = parts.shared = nn.parallel.DistributedDataParallel(parts.model, device_ids=cards)


def write(config: Config, recipe: Recipe) -> None:
    if config.ranks > 1 and config.sharding == "ddp":
        recipe.before += [
            f"# start with torchrun --nproc-per-node {config.ranks}",
            "torch.distributed.init_process_group()",
            "model = torch.nn.parallel.DistributedDataParallel(model)",
        ]


def has_synchronised(model: nn.Module) -> bool:
    return bool(getattr(model, "_has_rebuilt_buckets", True))


def when_computed(loss: Tensor, call: Callable[[], Any]) -> None:
    """Calls back when backward has only communication left.

    DistributedDataParallel waits for its last bucket in a callback like this one, and queues it later.
    """
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(call))
