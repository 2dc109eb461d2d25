"""Keep an exception in one of profkit's hooks from reaching the watched script."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from traceback import walk_tb
from typing import Any

from profiler_kit.runtime.patching import is_our_frame

Function = Callable[..., Any]

_handler: Callable[[Exception], None] | None = None


def report_to(handler: Callable[[Exception], None] | None) -> None:
    """Set the handler for the hooks' exceptions. Without one, they are raised like any other."""
    global _handler
    _handler = handler


def report(error: Exception) -> None:
    if _handler is None or is_from_signal_handler(error):
        raise error
    _handler(error)


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether the script's signal handler raised this. Python runs one within any code, profkit's too."""
    frames = [frame for frame, _ in walk_tb(error.__traceback__)]
    for interrupted, frame in pairwise(frames):
        if not is_our_frame(frame):
            names, rest, _, values = inspect.getargvalues(frame)
            more = values.get(rest or "")
            arguments = (*map(values.get, names), *(more if type(more) is tuple else ()))
            if any(isinstance(number, int) and given is interrupted for number, given in pairwise(arguments)):
                return True
    return False


@contextmanager
def ignored() -> Iterator[None]:
    """As `suppress(Exception)`, but what the script's signal handler raises goes on to the script."""
    try:
        yield
    except Exception as error:
        if is_from_signal_handler(error):
            raise


def guarded(callback: Function) -> Function:
    """Wrap a callback, so that it reports an exception and returns None."""

    @functools.wraps(callback)
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return callback(*args, **kwargs)
        except Exception as error:
            report(error)
            return None

    return call


def observe(around: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`around(original, ...)`, for a hook that only watches.

    Whether the hook fails before or after its call of `original`, that runs once, and the caller gets what it
    returned or raised.
    """
    returned: list[Any] = []
    raised: list[BaseException] = []

    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            returned.append(original(*args, **kwargs))
        except BaseException as error:
            raised.append(error)
            raise
        return returned[-1]

    try:
        return around(call, *args, **kwargs)
    except Exception as error:
        if raised and raised[-1] is error:
            raise
        report(error)
        if raised:
            raise raised[-1] from raised[-1].__cause__
    finally:
        raised.clear()  # Its traceback leads back here, and that cycle would keep the script's tensors alive.
    return returned[-1] if returned else original(*args, **kwargs)


def observing(around: Function) -> Function:
    """The hook, for `patch`, with its faults kept in as by `observe`."""
    return functools.partial(observe, around)
