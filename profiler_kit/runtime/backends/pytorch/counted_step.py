"""One warm-up step of a user's loop, followed operator by operator. It begins and ends inside profkit's hooks."""

from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode

from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import DATA
from profiler_kit.core.messages import Started
from profiler_kit.runtime.backends.pytorch import tensor_memory
from profiler_kit.runtime.backends.pytorch.script_counts import ScriptCounts
from profiler_kit.runtime.backends.pytorch.settings import switches

SEVERAL_CARDS = "The step uses several cards in one process, so the peak and the activations of each are not known."


class CountedStep:
    def __init__(self, tracker: tensor_memory.TensorTracker, phase: Callable[[], str], *, compiled: bool) -> None:
        self.tracker, self._compiled, self.spoilt = tracker, compiled, False
        # An optimizer's products, such as Muon's, are not the model's.
        self.counts = ScriptCounts(lambda: phase() not in (DATA, "update"))
        self._in_inference_mode = torch.is_inference_mode_enabled()
        with ExitStack() as stack:  # A mode that a failure left behind would slow every later step.
            if not compiled:
                stack.enter_context(tracker.following(None))
                stack.enter_context(tracker)
            stack.enter_context(self.counts)
            self._stack = stack.pop_all()
        self._running = True

    def spoil(self) -> None:
        self.spoilt |= self._running
        self.counts.active = self.tracker.active = False

    def stop(self) -> bool:
        """Leave the dispatch modes. False if that must wait, for a later mode or an inference mode to end."""
        is_inside = torch.is_inference_mode_enabled() and not self._in_inference_mode
        if self._running and (is_inside or _get_current_dispatch_mode() is not self.counts):
            self.spoil()
            return False
        self._running = False
        self._stack.close()
        return True

    def add_to(self, started: Started) -> None:
        counts, operators, started.unavailable = self.counts, self.counts.operators(), {}
        why = tensor_memory.COMPILED if self._compiled else SEVERAL_CARDS if operators.cards else None
        started.tensor_memory, why = (self.tracker.unfollowed(None), why) if why else self.tracker.memory()
        if why:
            started.unavailable["tensor_memory"] = why
        if counts.error:
            started.unavailable["mfu"] = f"Counting the FLOPs failed: {counts.error}"
            return
        started.flops_per_step, started.flops_left_out = counts.flops or None, sorted(counts.left_out)
        operators.own_checkpoints = counts.has_own_checkpoints or None
        started.facts |= Facts(operators=operators, switches=switches.read())
