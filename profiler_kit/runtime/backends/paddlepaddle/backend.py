"""The PaddlePaddle backend: what Paddle finds on this machine, the set-up of a trial, and its errors."""

import random
import re

import numpy as np
import paddle

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.measurement import Status
from profiler_kit.core.messages import Machine
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.paddlepaddle import switches
from profiler_kit.runtime.backends.paddlepaddle.checked_workload import sample
from profiler_kit.runtime.backends.paddlepaddle.step import PaddleStep as prepare
from profiler_kit.runtime.backends.paddlepaddle.switches import given
from profiler_kit.runtime.backends.paddlepaddle.workloads import as_workload

__all__ = ["as_workload", "given", "prepare", "sample"]

# A GPU build starts CUDA as it is imported.
forkable = not paddle.is_compiled_with_cuda()


def describe() -> Machine:
    count = paddle.device.cuda.device_count() if paddle.is_compiled_with_cuda() else 0
    cards = [paddle.device.cuda.get_device_properties(index) for index in range(count)]
    # Paddle tells neither a card's UUID nor its bus id, and a guess by index could read another card's power.
    gpus = [
        {"device": f"cuda:{index}", "name": card.name, "memory_bytes": card.total_memory, "ids": []}
        for index, card in enumerate(cards)
    ]
    return Machine(
        devices={gpu["device"]: gpu["name"] for gpu in gpus},
        classifiers=[],
        environment={
            "paddle": paddle.__version__,
            "paddle_cuda": paddle.version.cuda() if gpus else None,
            "paddle_cudnn": paddle.version.cudnn() if gpus else None,
            "gpus": gpus,
        },
        advice={"cuda": "Install paddlepaddle-gpu and check `nvidia-smi`", "mps": "Use torch or keras-torch"},
    )


def configure(config: Config, memory_limit_bytes: int | None) -> None:
    checks.check_supported(config)
    checks.check_axes(config)
    if config.device == "cpu" and config.dtype != "float32":
        raise Unsupported("Paddle's AMP does nothing on a CPU: the step would run in float32. It needs a GPU.")
    if config.device != "cpu" and memory_limit_bytes:
        paddle.set_flags({"FLAGS_gpu_memory_limit_mb": memory_limit_bytes >> 20})
    paddle.set_device(config.device.replace("cuda", "gpu"))
    paddle.base.core.set_num_threads(config.thread_count)
    switches.apply(config)
    for seed in (random.seed, np.random.seed, paddle.seed):
        seed(config.seed)


def explain(error: BaseException, config: Config) -> tuple[Status, str] | None:
    text = str(error)
    if "ResourceExhausted" in text:
        return "out_of_memory", "Out of memory. Try a smaller --batch-size."
    found = re.search(r"\((?:Unimplemented|NotFound)\) (.*kernel.*|.*not support.*)", text, re.IGNORECASE)
    if found and not config.is_reference:
        return "unsupported", f"Paddle has no kernel for this config: {found[1][:300]}"
    return None
