"""Keep a JAX loop at most one step ahead of its device.

A jitted call returns before its work is done. Most steps would seem to take no time, and one to take that of many.
"""

import sys
from typing import Any

from profiler_kit.runtime import faults


class JaxPacer:
    """Waits for the step before, so that the device always has one to work on."""

    def __init__(self) -> None:
        self._queued: Any = None
        self._is_donated = False

    def before_step(self) -> None:
        if self._is_donated:  # The call would delete it.
            self.wait()

    def after_step(self, result: Any) -> None:
        if jax := sys.modules.get("jax"):
            self._is_donated |= self._queued is not None and self._queued.is_deleted()
            self.wait()
            # All of a call's outputs are ready together. Keeping the smallest, usually the loss, costs no memory.
            leaves = reversed(jax.tree_util.tree_leaves(result))
            arrays = (each for each in leaves if isinstance(each, jax.Array) and not isinstance(each, jax.core.Tracer))
            self._queued = min(arrays, key=lambda each: each.size, default=None)

    def wait(self) -> None:
        queued, self._queued = self._queued, None
        with faults.ignored():  # It was deleted, or its step failed, which the script finds when it reads the result.
            if queued is not None:
                queued.block_until_ready()
