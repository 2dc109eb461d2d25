"""Look at each operator of an eager step as it runs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from profiler_kit.runtime.faults import is_from_signal_handler

_FAKE = torch._C._TorchDispatchModeKey.FAKE


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.active = True
        self.error: str | None = None
        self._fake_mode = torch._C._get_dispatch_mode(_FAKE)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind.__name__ == "DTensor" for kind in types or ()):
            return NotImplemented  # We then see what it does with this rank's share.
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        # A DTensor works out its shapes on fake tensors, which are no part of the step.
        if self.active and torch._C._get_dispatch_mode(_FAKE) is self._fake_mode:
            try:
                self.see(func, args, kwargs, output)
            except Exception as error:  # This may be real training, which no fault of ours may end.
                if is_from_signal_handler(error):
                    raise
                self.active, self.error = False, f"{type(error).__name__} at {func}: {error}".partition("\n")[0]
        return output

    def see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        raise NotImplementedError


@contextmanager
def without_anomaly_detection() -> Iterator[None]:
    """For profkit's own graphs. It bypasses the public switch, which profkit watches."""
    before = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
    torch._C.set_anomaly_enabled(False)
    try:
        yield
    finally:
        torch._C.set_anomaly_enabled(*before)


def name_of(func: Any) -> str:
    return str(getattr(func, "overloadpacket", func).__name__)


def in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def recomputing() -> list[str]:
    """If this operator is one of forward that a checkpoint runs again: the modules on the stack."""
    if not (in_backward() and torch.is_grad_enabled()):
        return []
    names, frame = list[str](), sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        names.append(str(frame.f_globals.get("__name__")))
    return names if "torch.utils.checkpoint" in names else []
