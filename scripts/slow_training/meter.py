"""The scripts' own stopwatch, which knows nothing of profkit, and the variables that steer them.

`STEPS` is how many steps a script takes, and `CURED=1` switches its cure on. Where `METER` names a file, each
timed interval is appended to it as a line of JSON, by loader workers too.
"""

import json
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.utils.data import get_worker_info

STEPS = int(os.environ.get("STEPS", "100"))
CURED = os.environ.get("CURED") == "1"

_log = open(os.environ["METER"], "a", buffering=1) if "METER" in os.environ else None  # noqa: SIM115
_step_began = time.monotonic()


def _record(kind: str, began: float) -> None:
    if _log:
        worker = get_worker_info()
        workers = worker.num_workers if worker else int(threading.current_thread() is not threading.main_thread())
        _log.write(json.dumps({"kind": kind, "began": began, "ended": time.monotonic(), "workers": workers}) + "\n")


@contextmanager
def timed(kind: str = "line") -> Iterator[None]:
    began = time.monotonic()
    yield
    _record(kind, began)


def time_backward(result: torch.Tensor, before: torch.Tensor) -> None:
    """Times the backward of the line that made `result`. `before` is the last tensor that was made before it.

    Autograd runs its nodes in the reverse of the order that made them, so the line's lie between these two.
    """
    if _log:
        began = []
        result.register_hook(lambda _: began.append(time.monotonic()))
        before.register_hook(lambda _: _record("line", began[0]))


def start() -> None:
    """Marks the start of a training loop."""
    global _step_began
    _step_began = time.monotonic()


def fetched() -> None:
    """Marks the end of the wait for a batch."""
    _record("wait", _step_began)


def step() -> None:
    """Marks the end of a step."""
    _record("step", _step_began)
    start()
