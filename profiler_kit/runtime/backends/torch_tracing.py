"""Record a few steps with torch.profiler. A watched script imports this too, so it stays light."""

import json
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from profiler_kit.core.messages import Trace
from profiler_kit.runtime.backends.ranges import module_label


class Recording:
    """Takes one step more than it keeps: the profiler can miss kernels at its start."""

    def __init__(self, device: torch.device, request: Trace, *, memory: bool) -> None:
        self._gpu, self._request, self._done = device if device.type == "cuda" else None, request, 0
        self._profiler = profile(
            activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._gpu else [])],
            schedule=schedule(wait=0, warmup=1, active=request.steps, repeat=1),
            record_shapes=True,
            profile_memory=memory,
            with_stack=request.with_stack,
        )

    def __enter__(self) -> Self:
        self._profiler.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._profiler.__exit__(*error)

    def step(self) -> None:
        if self._done == self._request.steps:
            self._profiler.add_metadata_json("profkit", json.dumps({"timed_step_ms": self._request.timed_step_ms}))
        if self._gpu and self._done in (0, self._request.steps):
            # The trace then holds the kernels of the kept steps: all of them, and no others.
            torch.cuda.synchronize(self._gpu)
        self._profiler.step()
        self._done += 1

    def save(self) -> None:
        partial = f"{self._request.path}.partial.gz"
        self._profiler.export_chrome_trace(partial)
        os.replace(partial, self._request.path)


@contextmanager
def module_ranges(model: nn.Module | None) -> Iterator[Callable[[], None]]:
    """A range around each module's forward.

    Without a model, each outermost module that runs is taken for one and named by its class, until the function
    that this yields is called.
    """
    names = {} if model is None else _labels(model, "")
    roots: Counter[str] = Counter()
    local = threading.local()  # Checkpointing runs modules again on autograd's threads.

    def enter(module: nn.Module, inputs: Any) -> None:
        if model is None and id(module) not in names and next(module.parameters(), None) is not None:
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                return
            roots[kind := type(module).__name__] += 1
            names.update(_labels(module, kind if roots[kind] == 1 else f"{kind}_{roots[kind]}"))
        if name := names.get(id(module)):
            vars(local).setdefault("open", []).append(record_function(name).__enter__())

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        if id(module) in names and getattr(local, "open", None):
            local.open.pop().__exit__(None, None, None)

    def forget() -> None:
        names.clear()
        roots.clear()

    # Global hooks, because nn.Transformer's layers leave their fast path once they have hooks of their own.
    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield forget


def _labels(model: nn.Module, prefix: str) -> dict[int, str]:
    return {id(module): module_label(path, module) for path, module in model.named_modules(prefix=prefix)}
