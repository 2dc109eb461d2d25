"""Find the rank that hangs. Each rank writes its stack on a signal, and the parent reads them."""

import faulthandler
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

import psutil

from profiler_kit.core.paths import SCRATCH_VARIABLE, SHARED_FOLDER

_FRAME = re.compile(r'File "(.*)", line (\d+) in (.*)')
_WAITING = re.compile(r"/torch/(distributed|autograd|nn/parallel|cuda)/|/profiler_kit/core/wire")


def dump_on_signal(rank: int, worker: int) -> None:
    """Write this rank's stack to a file on SIGWINCH, which any other process that gets it ignores."""
    (folder := Path(os.environ[SCRATCH_VARIABLE], SHARED_FOLDER)).mkdir(exist_ok=True)
    descriptor = os.open(folder / f"stack-{worker}-{rank}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600)
    faulthandler.register(signal.SIGWINCH, descriptor)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGWINCH))


def hung_ranks(scratch: Path, worker: int) -> str:
    """A sentence for each rank below that worker that is not just waiting for the others."""
    if not (files := sorted((scratch / SHARED_FOLDER).glob(f"stack-{worker}-*"))):
        return ""
    with suppress(psutil.Error):
        for process in psutil.Process(worker).children(recursive=True):  # torchrun gives each a session of its own.
            with suppress(psutil.Error):
                process.send_signal(signal.SIGWINCH)
        time.sleep(0.5)
    said = []
    for file in files:
        main_thread = file.read_text(errors="replace").rpartition("most recent call first")[2]
        if (frame := _FRAME.search(main_thread)) and not _WAITING.search(frame[1]):
            said.append(f"Rank {file.name.rpartition('-')[2]} is at {Path(frame[1]).name}:{frame[2]}, in {frame[3]}. ")
    return "".join(said[:4])
