"""What anomaly detection costs: it formats a stack for each node of the graph, and checks each gradient for NaN."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from profiler_kit.core.facts import AnomalyDetection, Place
from profiler_kit.runtime import places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.dispatch import in_backward
from profiler_kit.runtime.backends.pytorch.mistakes.replay import least_ms
from profiler_kit.runtime.backends.pytorch.mistakes.switched_on import on_switching_on

SETTER, _FORMAT_STACK = "torch.set_anomaly_enabled", "torch.fx.traceback.format_stack"


def switched_on_at(by_library: bool) -> Place | None:
    """Call it as that happens. Lightning acts on its option only once `fit` is called."""
    return (by_library and places.of_keyword("detect_anomaly")) or places.of_call(places.users_frame())


class AnomalyTimer:
    def __init__(self, steps_seen: Callable[[], int]) -> None:
        self._steps_seen = steps_seen
        self._place: Place | None = None
        self._stacks_s: dict[int, float] = defaultdict(float)
        self._checks_ms, self._checks = 0.0, 0
        self._latest_ms = 0.0

    def start(self, first_steps: ExitStack) -> None:
        """Its patches last until `first_steps` closes."""
        self._first_steps, self._was_on = first_steps, False
        self._stacks_s.clear()
        if torch.is_anomaly_enabled():
            self._time_stacks()
        first_steps.callback(on_switching_on(SETTER, torch.is_anomaly_enabled, self._switched_on))

    def _switched_on(self, by_library: bool) -> None:
        self._place = switched_on_at(by_library)
        self._time_stacks()

    def _time_stacks(self) -> None:
        if not self._was_on:
            self._was_on = True
            self._first_steps.callback(patches.replace(_FORMAT_STACK, self._timed(patches.get(_FORMAT_STACK))))

    def _timed(self, original: Callable[[], list[str]]) -> Callable[[], list[str]]:
        def format_stack() -> list[str]:
            started, lines = perf_counter(), original()
            self._stacks_s[self._steps_seen()] += perf_counter() - started
            return lines[:-1] if lines and __file__ in lines[-1] else lines

        return format_stack

    def forget_count(self) -> None:
        self._checks_ms, self._checks = 0.0, 0

    def see(self, name: str, args: Any) -> None:
        """An operator of the counted step. A check is `isnan`, and then `_is_any_true`, which little else calls."""
        if not (self._was_on and name in ("isnan", "_is_any_true") and in_backward()):
            return
        if name == "isnan":
            with _disable_current_modes():
                self._latest_ms = least_ms(lambda: bool(args[0].isnan().any()), args[0].device, runs=2)
        else:
            self._checks_ms, self._checks = self._checks_ms + self._latest_ms, self._checks + 1

    def found(self) -> AnomalyDetection | None:
        """Of the latest two steps the cheaper, since validation or other work may have fallen into one."""
        latest = self._steps_seen() - 1
        stacks_ms = 1000 * min(self._stacks_s[step] for step in range(max(0, latest - 1), latest + 1))
        if not (stacks_ms or self._checks):
            return None
        return AnomalyDetection(self._place, round(stacks_ms, 3), round(self._checks_ms, 3), self._checks)
