"""Refuse settings for a script that starts its other ranks itself, as Lightning does. They would not get them."""

import multiprocessing
import os
from contextlib import suppress
from typing import Any

import psutil
import torch.distributed as dist

from profiler_kit.core import messages as m
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.drivers.user_loop import UserLoop

_RANKS = ("RANK", "LOCAL_RANK")
_WORLD_SIZES = ("WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")


def refuse_partial_settings(loop: UserLoop, settings: list[str]) -> None:
    """It shows as the ranks join their process group, which is before any of them can take a step."""
    flags = " and ".join(f"--{name.replace('_', '-')}" for name in settings)
    said = f"The script starts its other ranks itself, and {flags} would reach only the first."
    launch = "`torchrun --nproc-per-node N -m profiler_kit watch ...`" if loop.watched else "--ranks N"

    def join(original: Any, group: Any) -> None:
        original(group)
        if group is None or group.size() == 1 or not _has_started_ranks(group.size()):
            return
        if loop.steps_seen:  # Ending it now would lose the training so far.
            loop.tell(m.Warn(said))
            return
        for child in psutil.Process().children(recursive=True):  # They would wait for this rank.
            with suppress(psutil.Error):
                child.kill()
        loop.tell(m.Failed("unsupported", said, hint=f"Start all ranks with {launch}, or change the script itself."))
        os._exit(2)

    if dist.is_available():
        patches.patch("torch.distributed.distributed_c10d._update_default_pg", join)


def _has_started_ranks(world_size: int) -> bool:
    at_start = psutil.Process().environ()
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            theirs = child.environ()
            if any(theirs.get(name) not in (None, at_start.get(name), os.environ.get(name)) for name in _RANKS):
                return True
    # multiprocessing passes a rank as an argument, so there the sign is that no launcher has started the ranks.
    was_launched = str(world_size) in map(at_start.get, _WORLD_SIZES)
    return not was_launched and bool(multiprocessing.active_children())
