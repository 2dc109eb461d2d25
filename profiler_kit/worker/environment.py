"""What a run records about the framework's machine and the model's code."""

import hashlib
import inspect
import os
import platform
import subprocess
from collections.abc import Callable
from pathlib import Path
from typing import Any

from profiler_kit.messages import Machine
from profiler_kit.records import Code
from profiler_kit.worker.nvml import Card


def complete(machine: Machine) -> Machine:
    """Add what the driver knows to what the backend found."""
    machine.environment["python"] = platform.python_version()
    for gpu in machine.environment["gpus"]:
        card = Card.find(gpu.pop("ids"))
        gpu |= card.describe() if card else dict.fromkeys(("driver", "power_limit_w", "persistence_mode"))
    return machine


def code_of(builder: Callable[..., Any]) -> Code:
    try:
        path = Path(inspect.getfile(inspect.unwrap(getattr(builder, "func", builder))))
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
    except (TypeError, OSError):
        return Code()  # Defined in a notebook, or in compiled code.
    code = Code(file=str(path), sha256=digest)
    # An ignored file, as in a virtual environment inside a project, is no part of that project's commit.
    if _git(path.parent, "check-ignore", path.name) is None and (commit := _git(path.parent, "rev-parse", "HEAD")):
        code.git_commit = commit
        tracked = bool(_git(path.parent, "ls-files", "--", path.name))
        code.git_clean = tracked and _git(path.parent, "status", "--porcelain", "--untracked-files=no") == ""
    return code


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
