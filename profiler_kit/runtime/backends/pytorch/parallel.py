"""One rank of a data-parallel trial."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from msgspec import structs
from torch import Tensor, nn
from torch.autograd import Variable

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported


def check_supported(config: Config) -> None:
    if config.inference:
        raise Unsupported("--ranks is for training: in inference the ranks would have nothing to exchange.")
    if config.device == "mps" or config.memory_format == "mkldnn":
        raise Unsupported("DistributedDataParallel works neither on MPS nor in the mkldnn layout.")


def _first_gpu(config: Config) -> int:
    return torch.device(config.device).index or 0


def join(config: Config) -> Config:
    """Enter the process group, and give the config as this rank runs it."""
    rank, on_cpu = int(os.environ["RANK"]), config.device == "cpu"
    device = "cpu" if on_cpu else f"cuda:{_first_gpu(config) + rank}"
    if not on_cpu:
        # Only now: where torch cannot ask NVML, counting starts CUDA, which no fork survives.
        if (needed := _first_gpu(config) + config.ranks) > torch.cuda.device_count():
            raise Unsupported(f"{config.ranks} ranks need {needed} GPUs, and there are {torch.cuda.device_count()}.")
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if on_cpu else "nccl")
    # Each rank makes a batch of its own. The weights are rank 0's.
    return structs.replace(config, device=device, seed=((config.seed or 0) + rank) % 2**32)


def largest(values: Sequence[float]) -> list[float]:
    """Each value's maximum over the ranks."""
    shared = torch.tensor(values, dtype=torch.float64, device="cuda" if dist.get_backend() == "nccl" else "cpu")
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return shared.tolist()


def has_synchronised(model: nn.Module) -> bool:
    return bool(getattr(model, "_has_rebuilt_buckets", True))


def when_computed(loss: Tensor, call: Callable[[], Any]) -> None:
    """Calls back when backward has only communication left.

    DistributedDataParallel waits for its last bucket in a callback like this one, and queues it later.
    """
    loss.register_hook(lambda _: Variable._execution_engine.queue_callback(call))
