"""The host's calls as a tree, with each operator's own time and the device work that it launched."""

from dataclasses import dataclass

import numpy as np

from profiler_kit.traces import tree
from profiler_kit.traces.columns import Role, TraceColumns, totals

BACKWARD_PREFIX = "autograd::engine::evaluate_function: "


@dataclass(frozen=True)
class Calls:
    """The host's call tree. Each array has an entry for every row of the trace."""

    trace: TraceColumns
    parent: np.ndarray
    is_operator: np.ndarray
    outermost: np.ndarray
    """The outermost operator that holds a row, or is it."""

    backward_node: np.ndarray
    """The innermost autograd node that holds a row, or is it."""

    launch: np.ndarray
    """For device work, its runtime call."""

    owner: np.ndarray
    """For a runtime call and for device work, the operator behind it."""

    self_ns: np.ndarray
    device_ns: np.ndarray | None

    @property
    def cost_ns(self) -> np.ndarray:
        """With a GPU, what an operator costs is the work that it launches."""
        return self.self_ns if self.device_ns is None else self.device_ns


def calls_of(trace: TraceColumns) -> Calls:
    size, length = len(trace.role), trace.end - trace.start
    is_operator = trace.role == Role.OPERATOR
    parent = tree.parents(trace, (trace.role >= Role.RANGE) & (trace.role <= Role.RUNTIME))
    children = np.flatnonzero(parent >= 0)
    self_ns = np.maximum(0, length - totals(parent[children], length[children], size))

    operator = tree.nearest(parent, is_operator)
    launch = launches_of(trace)
    owner = np.where(trace.is_work, tree.pick(operator, launch, -1), operator)
    owned = np.flatnonzero(trace.is_work & (owner >= 0))
    # Old traces have no wrapper around a node, but do say which thread ran its forward.
    is_node = trace.named(lambda name: name.startswith(BACKWARD_PREFIX) or name.endswith("::AccumulateGrad"))
    is_node = is_operator & (is_node | ((trace.forward_thread > 0) & (trace.sequence >= 0)))
    return Calls(
        trace=trace,
        parent=parent,
        is_operator=is_operator,
        outermost=tree.nearest(parent, is_operator & (tree.pick(operator, parent, -1) < 0)),
        backward_node=tree.nearest(parent, is_node),
        launch=launch,
        owner=owner,
        self_ns=np.where(is_operator, self_ns, 0),
        device_ns=totals(owner[owned], length[owned], size) if trace.is_work.any() else None,
    )


def launches_of(trace: TraceColumns) -> np.ndarray:
    launch = np.full(len(trace.role), -1, np.int32)
    calls = np.flatnonzero((trace.role == Role.RUNTIME) & (trace.correlation >= 0))
    if len(calls):
        calls = calls[np.argsort(trace.correlation[calls], kind="stable")]
        work = np.flatnonzero(trace.is_work)
        found = calls[np.minimum(np.searchsorted(trace.correlation[calls], trace.correlation[work]), len(calls) - 1)]
        launch[work] = np.where(trace.correlation[found] == trace.correlation[work], found, -1)
    return launch


def plain_name(name: str) -> str:
    return name.removeprefix(BACKWARD_PREFIX)
