"""Say where each process of a job is, once its steps have stopped."""

from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import psutil

from profiler_kit.analysis import stacks
from profiler_kit.analysis.stacks import Frame, Location
from profiler_kit.core.lines import is_users, place, short_path
from profiler_kit.measure.stacks import py_spy

MOST_PROCESSES, MOST_SENTENCES = 256, 8


class Whereabouts(NamedTuple):
    text: str
    file: str | None = None
    line: int | None = None
    """The likeliest cause."""

    is_profkits: bool = False
    """Whether the only rank is at profkit's own work, such as saving the trace."""


class _StalledThread(NamedTuple):
    who: str
    place: Location
    waits: bool
    is_profkits: bool


def whereabouts(root: int, ranks: Mapping[int, int]) -> Whereabouts:
    """Of that process and all below it. `ranks` gives the rank of each process that is known to take steps."""
    threads = []
    with suppress(psutil.Error):
        for process in [top := psutil.Process(root), *top.children(recursive=True)][:MOST_PROCESSES]:
            with suppress(psutil.Error):
                threads += _threads(process, ranks)
    # Those that only wait for others come last.
    threads.sort(key=lambda each: each.waits)
    together = defaultdict[tuple[Location, bool], list[str]](list)
    for each in threads:
        together[each.place, each.waits].append(each.who)
    said = " ".join(_sentence(who, *key) for key, who in list(together.items())[:MOST_SENTENCES])
    if not threads:
        return Whereabouts("")
    return Whereabouts(said, *threads[0].place[:2], len(ranks) == 1 and any(each.is_profkits for each in threads))


def _threads(process: psutil.Process, ranks: Mapping[int, int]) -> list[_StalledThread]:
    found, folder = [], process.cwd()
    for native_id, stack in py_spy.dump(process.pid).items():
        is_main, own = native_id == process.pid, stacks.own_part(stack)
        is_worker = any(frame.function == "_worker_loop" for frame in own)
        if is_worker and stacks.is_blocked(stack):
            continue  # It has made its batches, and has nothing to do with the stall.
        matters = is_worker or stacks.is_fetching(stack) or any(is_users(frame.file) for frame in own)
        if not ((matters or (is_main and process.pid in ranks)) and (at := stacks.place_of(stack))):
            continue
        who = f"loader worker {process.pid}" if is_worker else _name(process, ranks)
        at = at._replace(file=short_path(at.file, folder))
        found.append(
            _StalledThread(
                who if is_main else f"a thread of {who}", at, _waits_for_others(stack), stacks.is_profkits(own)
            )
        )
    return found


def _name(process: psutil.Process, ranks: Mapping[int, int]) -> str:
    if process.pid in ranks:
        return f"rank {ranks[process.pid]}" if len(ranks) > 1 or "RANK" in process.environ() else "the script"
    if (parent := process.ppid()) not in ranks and (rank := process.environ().get("RANK", "")).isdigit():
        return f"rank {rank}"  # It has taken no step yet.
    return f"{'child ' if parent in ranks else ''}process {process.pid}"


def _waits_for_others(stack: list[Frame]) -> bool:
    innermost = short_path(stack[-1].file, "")
    is_collective = innermost.startswith(("torch/distributed/", "torch/autograd/", "torch/nn/parallel/", "torch/cuda/"))
    return is_collective or stacks.is_blocked(stack) or stacks.is_profkits(stack)


def _sentence(who: list[str], at: Location, waits: bool) -> str:
    names = list(dict.fromkeys(who))
    subject = " and ".join(names if len(names) <= 2 else [names[0], f"{len(names) - 1} more"])
    verb = ("waits" if waits else "is") if len(names) == 1 else ("wait" if waits else "are")
    inside = f", calling {at.calls}" if at.calls else ""
    return f"{subject[0].upper()}{subject[1:]} {verb} at {place(at.file, at.line)}, in {at.function}{inside}."
