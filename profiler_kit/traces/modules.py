"""Tie each operator to a module: forward by the range around it, backward through the forward that made it."""

import re
from dataclasses import dataclass

import numpy as np

from profiler_kit.core.explanations import COMMUNICATION_MODULE, LOSS_MODULE, Module
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.backward import makers_of
from profiler_kit.traces.calls import Calls
from profiler_kit.traces.columns import Role, ms, totals
from profiler_kit.traces.phases import BACKWARD, FORWARD, OTHER, Phases

_OURS = re.compile(r"module: (.*?) ?\((\w+)\)", re.DOTALL)
_TORCHS = "nn.Module: "
"""What torch's own Python tracer writes, with a class and a count in place of a name."""


@dataclass(frozen=True)
class Modules:
    of_row: np.ndarray
    """An index into `paths`, or -1."""

    paths: list[str]
    types: dict[str, str]
    root: str | None = None
    """The model, whose children's paths do not start with its name."""


def modules_of(calls: Calls, phases: Phases) -> Modules:
    trace = calls.trace
    found = _ours(calls, phases) or _from_stacks(calls) or _from_scopes(calls)
    if found.paths and len(trace.scopes) == 1:
        _tie_backward(calls, found.of_row)
    return found


def _ours(calls: Calls, phases: Phases) -> Modules | None:
    trace = calls.trace
    matches = {code: found for code, name in enumerate(trace.names) if (found := _OURS.fullmatch(name))}
    if not matches:
        return None
    taken = {found[1] for found in matches.values()}
    root = next((found[2] + ("()" if found[2] in taken else "") for found in matches.values() if not found[1]), None)
    types = {found[1] or root or "": found[2] for found in matches.values()}
    index = {path: number for number, path in enumerate(types)}
    by_name = np.full(len(trace.names), -1)
    by_name[list(matches)] = [index[found[1] or root or ""] for found in matches.values()]
    module = by_name[trace.name]
    of_row = tree.pick(module, tree.nearest(calls.parent, module >= 0), -1)
    if (phases.of_row == BACKWARD).any():
        of_row[(of_row < 0) & (phases.of_row == FORWARD)] = len(types)
    return Modules(of_row, [*types, LOSS_MODULE], types, root)


def _from_stacks(calls: Calls) -> Modules | None:
    trace = calls.trace
    is_frame = (trace.role == Role.PYTHON) & trace.named(lambda name: name.startswith(_TORCHS))
    if not is_frame.any():
        return None
    parent = tree.parents(trace, is_frame | calls.is_operator | (trace.role == Role.RUNTIME))
    frames = np.flatnonzero(is_frame)
    index: dict[str, int] = {}
    path_of: dict[int, str] = {}
    outer = tree.above(parent, is_frame)[frames]
    for row, holder, code in zip(frames.tolist(), outer.tolist(), trace.name[frames].tolist(), strict=True):
        name = trace.names[code].removeprefix(_TORCHS).replace(".", "_")
        path_of[row] = f"{path_of[holder]}.{name}" if holder >= 0 else name
    # Checkpointing runs a module again without the frames around it, so each takes its longest path.
    longest = {path.rpartition(".")[2]: path for path in sorted(set(path_of.values()), key=len)}
    module = np.full(len(parent), -1)
    module[frames] = [index.setdefault(longest[path.rpartition(".")[2]], len(index)) for path in path_of.values()]
    types = {path: path.rpartition(".")[2].rpartition("_")[0] for path in index}
    return Modules(tree.pick(module, tree.nearest(parent, is_frame), -1), list(index), types)


def _from_scopes(calls: Calls) -> Modules:
    trace = calls.trace
    index: dict[str, int] = {}
    paths = [re.sub(r"^(.*/)?(gradient_tape|gradients)/", "", scope).rpartition("/")[0] for scope in trace.scopes]
    by_scope = np.array([index.setdefault(path.replace("/", "."), len(index)) if path else -1 for path in paths])
    module = by_scope[trace.scope]
    return Modules(tree.pick(module, tree.nearest(calls.parent, module >= 0), -1), list(index), {})


def _tie_backward(calls: Calls, module: np.ndarray) -> None:
    of_node = tree.pick(module, makers_of(calls), -1)
    inside = (calls.backward_node >= 0) & (module < 0)
    module[inside] = of_node[calls.backward_node[inside]]


def module_table(
    calls: Calls, phases: Phases, modules: Modules, kind: np.ndarray
) -> tuple[list[Module], dict[str, float]]:
    """Every module, each before those inside it, and the time that belongs to none."""
    trace, of_row, own = calls.trace, modules.of_row, []
    counted, cost = calls.is_operator, calls.self_ns
    if calls.device_ns is not None:
        # By piece of work, since a replayed graph has a launch inside some module and no operator.
        counted, cost = trace.is_work, trace.end - trace.start
        of_row = tree.pick(of_row, np.where(calls.owner >= 0, calls.owner, calls.launch), -1)
    # A bucket of gradients is sent from inside whichever layer filled it, and is no cost of that layer.
    paths = [*modules.paths, COMMUNICATION_MODULE] if modules.paths else []
    of_row = np.where(kind == kinds.KINDS.index(kinds.COMMUNICATION), len(paths) - 1, of_row)
    for phase in (FORWARD, BACKWARD):
        rows = np.flatnonzero(counted & (phases.of_row == phase))
        own.append(totals(of_row[rows] + 1, cost[rows], len(paths) + 1))
    times = np.array(own).T

    def parent_of(path: str) -> str | None:
        return (
            None
            if path in (LOSS_MODULE, COMMUNICATION_MODULE, modules.root)
            else path.rpartition(".")[0] or modules.root
        )

    sums: dict[str, np.ndarray] = {}
    for path, time in zip(paths, times[1:], strict=True):
        chain = [path]
        while (holder := parent_of(chain[-1])) is not None and len(chain) < 100:
            chain.append(holder)
        for name in reversed(chain) if time.any() else ():
            sums[name] = sums.get(name, 0) + time
    table = [
        Module(name=path, type=modules.types.get(path), parent=parent_of(path), forward_ms=ms(f), backward_ms=ms(b))
        for path, (f, b) in sums.items()
    ]
    unattributed = {"forward": ms(times[0, 0]), "backward": ms(times[0, 1])}
    if adrift := cost[trace.is_work & (calls.owner < 0) & (phases.of_row == OTHER)].sum():
        unattributed["other"] = ms(adrift)
    return table, unattributed
