"""Put a profiler range around each module's forward."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.profiler import record_function

from profiler_kit.backends.ranges import module_label


@contextmanager
def module_ranges(model: nn.Module) -> Iterator[None]:
    names = {id(module): module_label(path, module) for path, module in model.named_modules()}
    local = threading.local()  # Checkpointing runs modules again on autograd's threads.

    def enter(module: nn.Module, inputs: Any) -> None:
        if name := names.get(id(module)):
            vars(local).setdefault("open", []).append(record_function(name).__enter__())

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        if id(module) in names and getattr(local, "open", None):
            local.open.pop().__exit__(None, None, None)

    # Global hooks, because nn.Transformer's layers leave their fast path once they have hooks of their own.
    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave, always_call=True):
        yield
