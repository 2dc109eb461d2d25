"""Under torchrun each rank watches its own script, and rank 0 makes one run of them all."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, msgpack, structs

from profiler_kit.core import ranks
from profiler_kit.core.result import Rank, Result
from profiler_kit.measure.watching.session import Session

WAIT_S, WAIT_AFTER_FAILURE_S = 120, 15
_GRAVEST_FIRST = ("timeout", "crashed", "interrupted", "ok")


class Account(Struct):
    result: Result
    host: str
    notes: list[str]
    trace: bytes | None = None


def place() -> tuple[int, int]:
    """This rank, and how many there are. Without torchrun's store to meet in, each is on its own."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        with suppress(KeyError, ValueError):
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def hand_in(session: Session) -> str | None:
    """Gives what went wrong, if anything did."""
    account = _account(session)
    account.trace = Path(session.result.trace).read_bytes() if session.result.trace else None
    if _exchange(msgpack.encode(account), WAIT_AFTER_FAILURE_S) is None:
        return "This rank's results could not be passed to rank 0: torchrun's store did not answer."
    return None


def merge(session: Session, world_size: int) -> None:
    if world_size == 1:
        session.note_other_ranks()
        return
    answer = _exchange(b"", WAIT_S if session.result.status == "ok" else WAIT_AFTER_FAILURE_S)
    arrived = msgpack.decode(answer, type=dict[int, bytes]) if answer else {}
    accounts = {0: _account(session)} | {rank: msgpack.decode(data, type=Account) for rank, data in arrived.items()}
    if timed := {rank: account for rank, account in accounts.items() if account.result.trials}:
        session.run.results = [_merged(session, timed, world_size)]
    result, run = session.run.results[0], session.run
    result.status = min((each.result.status for each in accounts.values()), key=_GRAVEST_FIRST.index)
    failures = [f"Rank {rank}: {each.result.message}" for rank, each in accounts.items() if each.result.message]
    result.message, run.interrupted = " ".join(failures) or None, result.status == "interrupted"
    lost = {note for rank, each in accounts.items() if rank for note in each.notes if note.startswith("No trace")}
    run.notes += [f"On another rank: {note}" for note in sorted(lost - set(run.notes))]
    if missing := sorted(set(range(world_size)) - timed.keys()):
        run.notes.append(f"No steps came from rank {', '.join(map(str, missing))}, so there is no total throughput.")


def _account(session: Session) -> Account:
    return Account(session.result, session.run.environment["host"], session.run.notes)


def _exchange(data: bytes, wait_s: int) -> bytes | None:
    command = [sys.executable, "-P", "-m", "profiler_kit.runtime.backends.pytorch.exchange", str(wait_s)]
    with suppress(subprocess.TimeoutExpired):
        # In a session of its own, because torchrun signals a rank's whole process group.
        done = subprocess.run(command, input=data, capture_output=True, timeout=wait_s + 120, start_new_session=True)
        return None if done.returncode else done.stdout
    return None


def _merged(session: Session, accounts: dict[int, Account], world_size: int) -> Result:
    """The slowest rank's steps, with all ranks' samples."""
    found, samples, own = [], [], session.result
    for rank, account in accounts.items():
        totals = account.result.totals
        assert totals
        means = totals.mean_phase_ms()
        trace = own.trace if rank == 0 else None
        if account.trace:
            with suppress(OSError):
                Path(path := ranks.beside(session.trace_request.path, rank)).write_bytes(account.trace)
                trace = path
        found.append(Rank(rank=rank, step_ms=sum(means.values()), phase_ms=means, host=account.host, trace=trace))
        samples.append((totals.samples or 0) / totals.steps)
    slowest = accounts[found[ranks.slowest([rank.phase_ms for rank in found])[0]].rank]
    result = structs.replace(slowest.result, folder=own.folder, code=own.code, trace=own.trace, ranks=found)
    # Rank 0's device, so that the config is the same whichever rank was slowest.
    config = own.config if own.trials else result.config
    result.config, result.samples_per_step = structs.replace(config, ranks=world_size), None
    trial = result.trials[0]
    assert trial.totals
    trial.totals.samples = None
    if all(samples) and len(samples) == world_size:
        result.samples_per_step, trial.totals.samples = max(1, round(sum(samples))), sum(samples) * trial.totals.steps
    memories = [memory for account in accounts.values() if (memory := account.result.trials[0].memory)]
    trial.memory = ranks.most(memories) if memories else None
    return result
