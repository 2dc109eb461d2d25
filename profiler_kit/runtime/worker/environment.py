"""What a run records about the framework's machine and the model's code."""

import inspect
import platform
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler_kit.core.measurement import Code
from profiler_kit.core.messages import Machine
from profiler_kit.core.nvml import Card
from profiler_kit.core.provenance import code_at


def complete(machine: Machine) -> Machine:
    """Add what the driver knows to what the backend found."""
    machine.environment["python"] = platform.python_version()
    for gpu in machine.environment["gpus"]:
        card = Card.find(gpu.pop("ids"))
        if card and (free := card.state().free_bytes):
            machine.free_bytes[gpu["device"]] = free
        gpu |= card.describe() if card else dict.fromkeys(("driver", "power_limit_w", "persistence_mode"))
    return machine


def code_of(builder: Callable[..., Any]) -> Code:
    try:
        return code_at(Path(inspect.getfile(inspect.unwrap(getattr(builder, "func", builder)))))
    except (TypeError, OSError):
        return Code()  # Defined in a notebook, or in compiled code.
