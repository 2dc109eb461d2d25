"""The search for a script's mistakes. All but the timing of clean-up calls ends with the warm-up."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from profiler_kit.core.facts import CopiesToGpu, GpuWaits, Mistakes, Place
from profiler_kit.runtime import faults, places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.dispatch import in_backward, name_of
from profiler_kit.runtime.backends.pytorch.mistakes import clean_ups
from profiler_kit.runtime.backends.pytorch.mistakes.anomaly import AnomalyTimer
from profiler_kit.runtime.backends.pytorch.mistakes.attention import AttentionFinder
from profiler_kit.runtime.backends.pytorch.mistakes.parameter_groups import GroupTimer
from profiler_kit.runtime.backends.pytorch.mistakes.switched_on import on_switching_on
from profiler_kit.runtime.clock import OURS
from profiler_kit.runtime.drivers.steps import StepFinder

_ALWAYS_WAIT = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive")


class MistakeSearch:
    def __init__(self, steps: StepFinder) -> None:
        patches.require(patches.MISTAKES, patches.CACHES)
        self._clock = steps.loop.clock
        self._first_steps: ExitStack | None = None
        self._anomaly = AnomalyTimer(lambda: steps.loop.steps_seen)
        self._groups, self._attention = GroupTimer(), AttentionFinder()
        self._waits: Counter[Place] = Counter()
        self._copies = CopiesToGpu()
        self._deterministic_at: Place | None = None
        clean_ups.time_calls(steps)
        self.start()

    def start(self) -> None:
        """Call it again for a second warm-up, as when training follows what looked like inference."""
        if self._first_steps is None:
            self._first_steps = stack = ExitStack()
            self._anomaly.start(stack)
            self._groups.start(stack)
            is_on = torch.are_deterministic_algorithms_enabled
            stack.callback(on_switching_on("torch._C._set_deterministic_algorithms", is_on, self._note))

    def _note(self, by_library: bool) -> None:
        self._deterministic_at = places.of_call(places.users_frame())

    def begin_count(self) -> Callable[[Any, Any, dict[str, Any], Any], None]:
        """Gives the function that looks at each operator of the counted step."""
        self._forget_count()
        return self._see

    def _forget_count(self) -> None:
        self._anomaly.forget_count()
        self._attention, self._waits, self._copies = AttentionFinder(), Counter(), CopiesToGpu()

    def _see(self, func: Any, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        if self._clock.phase == OURS:
            return
        with faults.ignored():  # An unusual tensor costs a finding, and not the count.
            self._anomaly.see(name := name_of(func), args)
            self._attention.see(func, args, kwargs, output)
            if name == "_to_copy" and output.is_cuda and args[0].is_cpu and not in_backward():
                self._count_copy(args[0], is_blocking=not kwargs.get("non_blocking"))
            if _waits_for_gpu(name, args, kwargs, output) and (place := places.of_call(places.users_frame())):
                self._waits[Place(place.file, place.line)] += 1

    def _count_copy(self, source: torch.Tensor, *, is_blocking: bool) -> None:
        self._copies.blocking += is_blocking
        if source.is_pinned():
            self._copies.pinned += 1
        else:
            self._copies.pageable_bytes += source.nbytes

    def end(self, optimizers: Iterable[Any], *, counted: bool) -> Mistakes:
        """Call it off the clock, since it times some work of its own. `counted` is whether a whole step was."""
        if self._first_steps:
            self._first_steps.close()
            self._first_steps = None
        if not counted:
            self._forget_count()
        found = Mistakes()
        if torch.are_deterministic_algorithms_enabled() and torch._C._get_deterministic_fill_uninitialized_memory():
            found.fills_new_tensors, found.deterministic_at = True, self._deterministic_at
        if count_threads := getattr(sys.modules.get("cv2"), "getNumThreads", None):
            found.opencv_threads = count_threads()
        found.gpu_waits = [GpuWaits(*each) for each in self._waits.most_common(3)] or None
        found.copies_to_gpu = None if self._copies == CopiesToGpu() else self._copies
        found.anomaly_detection = self._anomaly.found()
        with _apart():
            found.written_attention = self._attention.found()
        with _apart():
            found.parameter_groups = self._groups.found(optimizers)
        return found


@contextmanager
def _apart() -> Iterator[None]:
    """Work of our own, whose warnings and failures, such as a lack of memory, are not the script's."""
    with faults.ignored(), warnings.catch_warnings(action="ignore"):
        yield


def _waits_for_gpu(name: str, args: Any, kwargs: dict[str, Any], output: Any) -> bool:
    if name == "_to_copy":
        crosses = args[0].is_cuda != output.is_cuda
        return crosses and not kwargs.get("non_blocking") and not in_backward()
    if name == "index":
        return args[0].is_cuda and any(getattr(each, "dtype", None) == torch.bool for each in args[1])
    return name in _ALWAYS_WAIT and args[0].is_cuda and not in_backward()
