"""Under torchrun each rank watches its own script, and rank 0 makes one run of them all."""

import io
import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import cast

from msgspec import structs

from profiler_kit.core import messages as m, ranks
from profiler_kit.core.measurement import Measurement, Memory, Rank
from profiler_kit.measure.commands.watching.session import Session
from profiler_kit.measure.schedule import samples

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
    if _exchange(m.encode(finished), WAIT_AFTER_FAILURE_S) is None:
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
            everyone.append(cast(m.Finished, m.decode(arrived.read)))
    if timed := [each for each in everyone if each.measurement.trials]:
        session.measurement = _merged(session, timed, world_size)
    measurement, run = session.measurement, session.run
    measurement.status = min((each.measurement.status for each in everyone), key=_GRAVEST_FIRST.index)
    failures = [f"Rank {each.rank}: {each.measurement.message}" for each in everyone if each.measurement.message]
    measurement.message, run.interrupted = " ".join(failures) or None, measurement.status == "interrupted"
    reasons = {each.untraced for each in everyone if each.untraced and each.untraced != session.untraced}
    run.notes += [f"On another rank: No trace was captured: {reason}." for reason in sorted(reasons)]
    if missing := sorted(set(range(world_size)) - {each.rank for each in timed}):
        run.notes.append(f"No steps came from rank {', '.join(map(str, missing))}, so there is no total throughput.")


def _finished(session: Session, rank: int) -> m.Finished:
    return m.Finished(rank, session.run.environment["host"], session.measurement, session.untraced)


def _exchange(data: bytes, wait_s: int) -> bytes | None:
    command = [sys.executable, "-P", "-m", "profiler_kit.runtime.backends.pytorch.exchange", str(wait_s)]
    with suppress(subprocess.TimeoutExpired):
        # In a session of its own, because torchrun signals a rank's whole process group.
        done = subprocess.run(command, input=data, capture_output=True, timeout=wait_s + 120, start_new_session=True)
        return None if done.returncode else done.stdout
    return None


def _merged(session: Session, timed: list[m.Finished], world_size: int) -> Measurement:
    own, trials = session.measurement, [each.measurement.trials[0] for each in timed]
    steps = [ranks.RankSteps(trial.blocks, trial.memory or Memory(rss_bytes=0), trial.totals) for trial in trials]
    rows = []
    for each, means in zip(timed, map(ranks.RankSteps.mean_phase_ms, steps), strict=True):
        trace = own.trace if each.rank == 0 else None
        if each.trace:
            with suppress(OSError):
                Path(path := ranks.rank_path(session.trace_request.path, each.rank)).write_bytes(each.trace)
                trace = path
        rows.append(Rank(rank=each.rank, step_ms=sum(means.values()), phase_ms=means, host=each.host, trace=trace))
    index, (blocks, memory, totals) = ranks.merge(steps)
    assert totals
    if len(timed) < world_size:
        totals.samples = None
    slowest = timed[index].measurement
    merged = structs.replace(
        slowest,
        # Rank 0's device, so that the config is the same whichever rank was slowest.
        config=structs.replace(own.config if own.trials else slowest.config, ranks=world_size),
        folder=own.folder,
        code=own.code,
        trace=own.trace,
        ranks=rows,
        trials=[structs.replace(trials[index], blocks=blocks, memory=memory, totals=totals)],
        samples_per_step=max(1, round(totals.samples / totals.steps)) if totals.samples else None,
        flops_per_step=slowest.flops_per_step and world_size * slowest.flops_per_step,
    )
    samples.count_work(merged)
    return merged
