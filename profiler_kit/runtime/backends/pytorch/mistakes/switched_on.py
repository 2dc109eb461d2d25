"""Notice when a script turns on one of torch's process-wide switches."""

from collections.abc import Callable
from typing import Any

from profiler_kit.runtime import functions, places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.faults import Function, observing

_PUBLIC_SETTERS = ("torch", "torch.autograd.anomaly_mode")


def on_switching_on(setter: str, is_on: Callable[[], bool], call: Callable[[bool], object]) -> Callable[[], None]:
    """Call back with whether a library did it on the script's behalf. Gives the function that undoes this."""

    def switch(original: Function, mode: Any, *args: Any, **kwargs: Any) -> Any:
        if mode and not is_on():
            stack = (each for each in functions.frames() if not functions.is_ours(each.f_code))
            caller = next(each for each in stack if each.f_globals.get("__name__") not in _PUBLIC_SETTERS)
            if places.package_of(caller) != "torch":  # The compiler uses these switches too.
                call(not functions.is_users(caller.f_code.co_filename))
        return original(mode, *args, **kwargs)

    return patches.patch(setter, observing(switch))
