"""The PyTorch backend: what torch finds on this machine, and the set-up of a trial."""

import random
from typing import Any

import numpy as np
import torch
import torchvision

from profiler_kit.core.config import Config
from profiler_kit.core.messages import Machine
from profiler_kit.runtime.backends.pytorch import parallel
from profiler_kit.runtime.backends.pytorch.device import gpu_ids
from profiler_kit.runtime.backends.pytorch.failures import explain
from profiler_kit.runtime.backends.pytorch.peak import measure_peak
from profiler_kit.runtime.backends.pytorch.sampling.workload import sample
from profiler_kit.runtime.backends.pytorch.settings import loader as workers, persistent_workers
from profiler_kit.runtime.backends.pytorch.settings.switches import given
from profiler_kit.runtime.backends.pytorch.step import TorchStep as prepare
from profiler_kit.runtime.backends.pytorch.workloads import as_workload

__all__ = [
    "as_workload",
    "explain",
    "given",
    "measure_peak",
    "parallel",
    "persistent_workers",
    "prepare",
    "sample",
    "workers",
]

forkable = True


def describe() -> Machine:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    devices = {f"cuda:{index}": torch.cuda.get_device_name(index) for index in range(count)}
    if torch.backends.mps.is_available():
        devices["mps"] = "Apple GPU"
    environment: dict[str, Any] = {
        "torch": str(torch.__version__),
        "torchvision": str(torchvision.__version__),
        "cuda": torch.version.cuda,
        "cudnn": _cudnn_version() if count else None,
        "cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "gpus": [
            {
                "device": f"cuda:{index}",
                "name": devices[f"cuda:{index}"],
                "memory_bytes": torch.cuda.get_device_properties(index).total_memory,
                "ids": gpu_ids(torch.device("cuda", index)),
            }
            for index in range(count)
        ],
    }
    built_for_gpu = torch.version.cuda or torch.version.hip
    cause = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES" if built_for_gpu else "Install a CUDA build of torch"
    return Machine(
        devices=devices,
        classifiers=torchvision.models.list_models(torchvision.models),
        environment=environment,
        advice={"cuda": cause, "mps": "It needs a Mac with Apple silicon"},
        free_bytes={"mps": torch.mps.recommended_max_memory()} if "mps" in devices else {},
    )


def _cudnn_version() -> int | str | None:
    try:
        return torch.backends.cudnn.version()
    except RuntimeError:  # Only convolutions on the GPU need it, and they give torch's own explanation.
        return "not the one that torch was built with"


def try_compiler(device: str) -> None:
    from torch._inductor import config, utils

    # A cached kernel would need no compiler, and one kernel is not worth a pool of processes.
    with utils.fresh_inductor_cache(), config.patch(compile_threads=1):
        torch.compile(lambda x: x.sin() + 1)(torch.ones(8, device=device)).cpu()


def configure(config: Config, memory_limit_bytes: int | None) -> None:
    torch.set_num_threads(config.thread_count)
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(config.seed or 0)
    persistent_workers.install(config)
    if config.workers is not None:
        workers.Workers(config.workers)
    device = torch.device(config.device)
    if device.type == "cuda":
        index = device.index or 0
        torch.cuda.set_device(index)
        if memory_limit_bytes:
            total = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(1.0, memory_limit_bytes / total), index)
    elif device.type == "mps" and memory_limit_bytes:
        torch.mps.set_per_process_memory_fraction(min(1.0, memory_limit_bytes / torch.mps.recommended_max_memory()))
