"""Time a loop's calls of `gc.collect()` and `empty_cache()` on the step's own clock. Other steps pay nothing."""

import gc
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

import torch

from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT
from profiler_kit.runtime import patching, places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.clock import Call
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import Function, observe

SURVEYED_STEPS = 2
"""A mark within a function of the user's would change what the survey makes of it."""

in_place_of: dict[str, Function] = {}
"""What a timed function's calls go through. A script may hold the function, so a later patch would miss them."""


def patch_calls(function: str, around: Callable[..., Any]) -> None:
    """Each call of `GC_COLLECT` or `EMPTY_CACHE` becomes `around(original, ...)`, unless the compiler traces it."""

    def call(original: Function, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if torch.compiler.is_compiling() else around(original, *args, **kwargs)

    if function == GC_COLLECT:
        patching.patch(gc, "collect", call)
    else:
        for path in patches.PATHS[patches.CACHES]:
            patches.patch(path, call)


def time_calls(steps: StepFinder) -> None:
    def timed(function: str, original: Function, *args: Any, **kwargs: Any) -> Any:
        clock = steps.loop.clock
        original = partial(in_place_of[function], original) if function in in_place_of else original
        if get_ident() != steps.thread or steps.loop.steps_seen < SURVEYED_STEPS:
            return original(*args, **kwargs)
        phase = clock.phase
        clock.mark(Call(phase, function, places.of_call(places.users_frame())))
        try:
            return original(*args, **kwargs)
        finally:
            clock.mark(phase)

    for function in (GC_COLLECT, EMPTY_CACHE):
        patch_calls(function, partial(observe, partial(timed, function)))
