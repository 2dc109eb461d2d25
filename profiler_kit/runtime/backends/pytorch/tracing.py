"""Record a few steps with torch.profiler. A watched script imports this too, so it stays light."""

import ctypes
import os
import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import cache
from typing import Any

import msgspec
import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, schedule

from profiler_kit.core.measurement import DATA
from profiler_kit.core.messages import Trace, Traced
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.line_tracer import LineTracer
from profiler_kit.runtime.device import NoTrace, module_label
from profiler_kit.runtime.faults import guarded


@contextmanager
def _range(name: str) -> Iterator[None]:
    """A profiler range. `record_function` is an operator, which torch.jit.trace and torch.export would capture."""
    handle = torch.autograd._record_function_with_args_enter(name)
    try:
        yield
    finally:
        torch.autograd._record_function_with_args_exit(handle)


@cache
def _let_forks_exit() -> None:
    """Let a forked child skip the profiler's destructor, which waits for a thread that only the parent has."""
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        # The last handler to be registered runs first, after Python's own clean-up, and gets the exit code.
        os.register_at_fork(after_in_child=lambda: libc.on_exit(libc._exit, None))


class TorchTracer:
    """Takes one step more than it keeps: the profiler can miss kernels at its start."""

    starting = False
    """Whether a profiler that is being made is ours, and not the script's."""

    def __init__(self, device: torch.device, request: Trace, *, watched: bool) -> None:
        if watched and torch.autograd._profiler_enabled():
            raise NoTrace("another profiler was running, and torch allows one at a time")
        self._gpu, self._request = device if device.type == "cuda" else None, request
        _let_forks_exit()
        self.steps, self._done, self._running = 1 + request.steps, 0, ExitStack()
        with _quietly():
            self._profiler = profile(
                activities=[ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._gpu else [])],
                schedule=schedule(wait=0, warmup=1, active=request.steps, repeat=1),
                record_shapes=True,
                # A CPU's allocator complains, on the script's stderr, of each block that outlives the trace.
                profile_memory=not watched or self._gpu is not None,
                with_stack=request.with_stack,
            )
            self._running.enter_context(self._profiler)
        # Hooks would have a graph compiled again.
        self._forget = self._running.enter_context(module_ranges(None)) if watched and not graphs() else None
        self._lines = LineTracer() if watched else None
        if self._lines:
            self._running.callback(self._lines.stop)

    @contextmanager
    def new_range(self, name: str) -> Iterator[None]:
        if self._lines:
            self._lines.follow()
        # A loader is mostly plain Python, and forks its workers.
        with self._lines.paused() if self._lines and name == DATA else nullcontext(), _range(name):
            yield

    def end_step(self) -> None:
        if (
            self._forget and not self._done
        ):  # The trace may have begun inside the model, whose layers passed for models.
            self._forget()
        if self._lines and not self._done:
            self._lines.forget()
        with _quietly():
            if self._done == self._request.steps:
                self._add_header()
            if self._gpu and self._done in (0, self._request.steps):
                # The trace then holds the kernels of the kept steps: all of them, and no others.
                torch.cuda.synchronize(self._gpu)
            self._profiler.step()
        self._done += 1

    def _add_header(self) -> None:
        header: dict[str, Any] = {"timed_step_ms": self._request.timed_step_ms}
        if self._lines:
            self._lines.stop()
            header["lines"] = self._lines.log()
        self._profiler.add_metadata_json("profkit", msgspec.json.encode(header).decode())

    def stop(self) -> None:
        with _quietly():
            self._running.close()

    def save(self) -> Traced:
        partial = f"{self._request.path}.partial.gz"
        self._profiler.export_chrome_trace(partial)
        os.replace(partial, self._request.path)
        return Traced()


def graphs() -> int:
    """How many graphs torch.compile has made. Asking must not import the compiler."""
    counters = getattr(sys.modules.get("torch._dynamo.utils"), "counters", None)
    return 0 if counters is None else int(counters["stats"].get("unique_graphs", 0))


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the profiler, which announces its stages on a stderr that may be a script's."""
    with suppress(OSError):  # It may be a file on a full disk.
        sys.stderr.flush()
    stderr, TorchTracer.starting = os.dup(2), True
    try:
        with open(os.devnull, "w") as nowhere, warnings.catch_warnings(action="ignore"):
            os.dup2(nowhere.fileno(), 2)
            yield
    finally:
        TorchTracer.starting = False
        os.dup2(stderr, 2)
        os.close(stderr)


def _profiler_range(path: str, module: nn.Module) -> AbstractContextManager[Any]:
    return _range(module_label(path, module))


@contextmanager
def module_ranges(
    model: nn.Module | None, new_range: Callable[[str, nn.Module], AbstractContextManager[Any]] = _profiler_range
) -> Iterator[Callable[[], None]]:
    """A range around each module's forward.

    Without a model, each outermost module that runs is taken for one and named by its class, until the function
    that this yields is called.
    """
    paths = {} if model is None else _paths(model, "")
    roots: Counter[str] = Counter()
    local = threading.local()  # Checkpointing runs modules again on autograd's threads.

    def enter(module: nn.Module, inputs: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if model is None and id(module) not in paths and next(module.parameters(), None) is not None:
            if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
                return
            roots[kind := type(module).__name__] += 1
            paths.update(_paths(module, kind if roots[kind] == 1 else f"{kind}_{roots[kind]}"))
        if id(module) in paths:
            (opened := new_range(paths[id(module)], module)).__enter__()
            vars(local).setdefault("open", []).append(opened)

    def leave(module: nn.Module, inputs: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and id(module) in paths and getattr(local, "open", None):
            local.open.pop().__exit__(None, None, None)

    def forget() -> None:
        paths.clear()
        roots.clear()

    # Global hooks, because nn.Transformer's layers leave their fast path once they have hooks of their own.
    with (
        patches.before_any_module(guarded(enter)),
        patches.after_any_module(guarded(leave), always_call=True),
    ):
        yield forget


def _paths(model: nn.Module, prefix: str) -> dict[int, str]:
    return {id(module): path for path, module in model.named_modules(prefix=prefix)}
