"""What the step under way has been given: its models' calls, and the sizes of their graphs."""

import math
from typing import NamedTuple

Shapes = tuple[tuple[int, ...], ...]
Call = tuple[object, int, Shapes]
"""What was called, the axis of its samples, and its inputs' shapes. A plain tuple, since each step makes one."""


class Inputs(NamedTuple):
    """Steps with equal inputs are taken to do the same work."""

    calls: tuple[Call, ...] = ()
    nodes: int = 0
    """Of autograd's graphs. It shows work that the shapes do not, such as layers that are dropped at random."""

    def largest(self) -> Shapes:
        return max((shapes for _, _, shapes in self.calls), key=elements, default=())


def elements(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


class StepInputs:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.nodes = self._trained_calls = 0
        self.first_node: int | None = None
        """Of the graph that is being built."""

    def trained(self, next_node: int = 0) -> None:
        """The calls so far are no validation."""
        if self.first_node is not None:
            self.nodes += next_node - self.first_node
        self._trained_calls, self.first_node = len(self.calls), None

    def validated(self) -> None:
        del self.calls[self._trained_calls :]
        self.first_node = None

    def cut(self) -> tuple[tuple[Call, ...], int]:
        """The fields of the step's `Inputs`. The next step begins."""
        taken = tuple(self.calls), self.nodes
        self.calls.clear()
        self.nodes, self._trained_calls, self.first_node = 0, 0, None
        return taken
