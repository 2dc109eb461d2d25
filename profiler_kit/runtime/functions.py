"""Find the user's own functions, and hook them."""

import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from profiler_kit.core.lines import OURS as OURS, is_users as is_users
from profiler_kit.runtime.faults import observe
from profiler_kit.runtime.patching import hide_our_frames

# The locals are there because a function's code must have as many free variables as its closure has cells.
_CALLER = """
def outer({free}):
    def call(*args, _profkit, **kwargs):
        ({free})
        try:
            return _profkit(*args, **kwargs)
        except BaseException as error:
            error.__traceback__ = error.__traceback__.tb_next
            raise
"""


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith((OURS, "<profkit"))


def frames(frame: FrameType | None = None) -> Iterator[FrameType]:
    """The stack's frames, from this one or the caller's outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def place(file: str, line: int | None) -> str:
    """A file and line, as the user would name them."""
    relative = os.path.relpath(file)
    return f"{os.path.basename(file) if relative.startswith('..') else relative}:{line}"


def functions_of(code: CodeType) -> list[FunctionType]:
    return [each for each in gc.get_referrers(code) if isinstance(each, FunctionType) and each.__code__ is code]


class _Hook:
    def __init__(self, original: Callable[..., Any], around: Callable[..., Any]) -> None:
        self._original, self._around = original, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return observe(self._around, self._original, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    def __reduce__(self) -> tuple[Any, ...]:
        """A function that is pickled for another process, as by cloudpickle, goes without the hook."""
        return functools.partial, (self._original,)


def intercept(function: FunctionType, around: Callable[..., Any]) -> None:
    """Each call becomes `around(original, *args, **kwargs)`, under whatever name the function is called.

    Its code is replaced, since a local variable or another module may hold the function itself.
    """
    code = function.__code__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    original.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(original, function, updated=())
    vars(original).clear()
    module = compile(_CALLER.format(free="".join(f"{name}," for name in code.co_freevars)), "<profkit>", "exec")
    call = _inner(_inner(module))
    function.__code__ = call.replace(co_name=code.co_name, co_qualname=code.co_qualname)
    function.__kwdefaults__ = {"_profkit": _Hook(original, around)}
    vars(function).setdefault("__wrapped__", original)  # For inspect.signature.


def _inner(code: CodeType) -> CodeType:
    return next(each for each in code.co_consts if isinstance(each, CodeType))
