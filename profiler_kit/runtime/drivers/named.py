"""Wait for the functions that `--data-fn` and `--step-fn` name to be defined, and hook them."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType
from typing import Any

import wrapt

from profiler_kit.runtime import faults, functions

Around = Callable[..., Any]


class NamedFunctions:
    """Inspects each call until all the named functions are found, which slows the script's start a little."""

    def __init__(self, wanted: dict[str, Around]) -> None:
        self.missing = wanted
        self.generators: list[str] = []
        self._trace = faults.guarded(self._on_call)
        self.resume()

    def pause(self) -> None:
        if sys.gettrace() is self._trace:
            sys.settrace(None)

    def resume(self) -> None:
        if self.missing:
            sys.settrace(self._trace)

    def give_up(self) -> list[str]:
        self.pause()
        missing, self.missing = list(self.missing), {}
        return missing

    def _on_call(self, frame: FrameType, event: str, _: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        names = caller.f_globals if caller and functions.is_users(caller.f_code.co_filename) else {}
        is_users = functions.is_users(code.co_filename)
        for name in list(self.missing) if names or is_users or "." in code.co_qualname else ():
            is_it = f".{code.co_qualname}".endswith(f".{name}") and (is_users or "." in name)
            if inspect.isgeneratorfunction(names.get(name)) or (is_it and code.co_flags & inspect.CO_GENERATOR):
                del self.missing[name]
                self.generators.append(name)
                continue
            if is_it:
                frame.f_trace_lines = False
                return partial(faults.guarded(self._on_first_return), name)
            # By its name: under tf.function or jax.jit, the function's own code runs only when it is traced.
            if (callable(found := names.get(name)) and not isinstance(found, FunctionType)) or hasattr(
                found, "__wrapped__"
            ):
                names[name] = _wrapped(found, self.missing.pop(name))
            elif isinstance(found, FunctionType):
                functions.intercept(found, self.missing.pop(name))
        if not self.missing:
            self.pause()
        return None

    def _on_first_return(self, name: str, frame: FrameType, event: str, value: Any) -> None:
        """This call was under way when the function was found. Its end still counts."""
        if event == "return" and (around := self.missing.pop(name, None)):
            for function in functions.functions_of(frame.f_code):
                functions.intercept(function, around)
            if not self.missing:
                self.pause()
            around(lambda: value)


def _wrapped(function: Any, around: Around) -> Any:
    return wrapt.FunctionWrapper(
        function, lambda original, _, args, kwargs: faults.observe(around, original, *args, **kwargs)
    )
