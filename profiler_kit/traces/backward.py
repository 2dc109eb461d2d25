"""Tie each autograd node to the forward operator that made it."""

import numpy as np

from profiler_kit.traces import tree
from profiler_kit.traces.calls import Calls
from profiler_kit.traces.columns import TraceColumns


def nodes_of(calls: Calls) -> np.ndarray:
    return np.flatnonzero(calls.backward_node == np.arange(len(calls.parent)))


def makers_of(calls: Calls) -> np.ndarray:
    """For each node, the row of its forward operator; -1 for none, and for other rows."""
    trace, nodes = calls.trace, nodes_of(calls)
    numbered = nodes[trace.sequence[nodes] >= 0]
    forward = np.flatnonzero(calls.is_operator & (trace.sequence >= 0) & (trace.forward_thread <= 0))
    maker = np.full(len(calls.parent), -1)
    for thread in np.unique(trace.forward_thread[numbered]):
        wanted = numbered[trace.forward_thread[numbered] == thread]
        maker[wanted] = _with_same_number(trace, forward, wanted)
    # A weight's gradient is accumulated straight after the node that computed it.
    before = np.maximum.accumulate(np.where(trace.sequence[nodes] >= 0, nodes, -1))
    same_thread = tree.pick(trace.track, before, -1) == trace.track[nodes]
    maker[nodes] = np.where(same_thread, tree.pick(maker, before, -1), -1)
    return maker


def _with_same_number(trace: TraceColumns, forward: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """For each node, the last forward operator before it with its number. Earlier ones only peeked at it."""
    # Each thread counts for itself, and the trace does not say which of them a node's number is from.
    matching = forward[np.isin(trace.sequence[forward], trace.sequence[nodes])]
    if not len(matching):
        return np.full(len(nodes), -1)
    rows = np.r_[matching[trace.track[matching] == np.bincount(trace.track[matching]).argmax()], nodes]
    order = np.lexsort((trace.start[rows], trace.sequence[rows]))
    is_forward = order < len(rows) - len(nodes)
    latest = tree.pick(rows[order], np.maximum.accumulate(np.where(is_forward, np.arange(len(rows)), -1)), -1)
    makers = np.empty(len(rows), np.int64)
    makers[order] = np.where(tree.pick(trace.sequence, latest, -1) == trace.sequence[rows[order]], latest, -1)
    return makers[-len(nodes) :]
