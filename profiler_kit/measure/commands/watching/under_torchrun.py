"""Under `torchrun -m profiler_kit` each rank watches its own script, and rank 0, on any node, makes one run of all."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

from profiler_kit.core import messages as m, ranks, wire
from profiler_kit.measure.commands.watching.merged_ranks import merged
from profiler_kit.measure.commands.watching.session import Session

WAIT_S, WAIT_AFTER_FAILURE_S = 120, 15
_GRAVEST_FIRST = ("timeout", "crashed", "interrupted", "ok")


def place() -> tuple[int, int]:
    """This rank, and how many there are. Without torchrun's store to meet in, each is on its own."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(KeyError, ValueError):
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def send(session: Session, rank: int) -> str | None:
    """Pass this rank's measurement to rank 0. Gives what went wrong, if anything did."""
    finished = _finished(session, rank)
    finished.trace = Path(session.measurement.trace).read_bytes() if session.measurement.trace else None
    if _exchange(wire.encode(finished), WAIT_AFTER_FAILURE_S) is None:
        return "This rank's results could not be passed to rank 0: torchrun's store did not answer."
    return None


def merge(session: Session, world_size: int) -> None:
    if world_size == 1:
        session.note_other_ranks()
        return
    arrived = io.BytesIO(_exchange(b"", WAIT_S if session.measurement.status == "ok" else WAIT_AFTER_FAILURE_S) or b"")
    everyone = [_finished(session, 0)]
    with suppress(EOFError):
        while True:
            everyone.append(cast(m.Finished, wire.decode(arrived.read)))
    for each in everyone[1:]:
        each.measurement.trace = None
        if each.trace:
            with suppress(OSError):
                Path(path := ranks.rank_path(session.trace_request.path, each.rank)).write_bytes(each.trace)
                each.measurement.trace = path
    session.measurement, notes = merged(everyone, world_size)
    measurement, run = session.measurement, session.run
    measurement.status = min((each.measurement.status for each in everyone), key=_GRAVEST_FIRST.index)
    failures = [f"Rank {each.rank}: {each.measurement.message}" for each in everyone if each.measurement.message]
    measurement.message, run.interrupted = " ".join(failures) or None, measurement.status == "interrupted"
    run.notes += notes


def _finished(session: Session, rank: int) -> m.Finished:
    return m.Finished(
        rank, session.run.environment["host"], session.measurement, session.first.untraced if session.first else None
    )


def _exchange(data: bytes, wait_s: int) -> bytes | None:
    command = [sys.executable, "-P", "-m", "profiler_kit.runtime.backends.pytorch.exchange", str(wait_s)]
    with suppress(subprocess.TimeoutExpired):
        # In a session of its own, because torchrun signals a rank's whole process group.
        done = subprocess.run(command, input=data, capture_output=True, timeout=wait_s + 120, start_new_session=True)
        return None if done.returncode else done.stdout
    return None
