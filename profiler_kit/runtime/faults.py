"""Keep an exception in one of profkit's hooks from reaching the watched script."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from traceback import walk_tb
from typing import Any

from profiler_kit.runtime.patching import hide_our_frames, is_our_frame

Function = Callable[..., Any]

_handler: Callable[[Exception], None] | None = None
_NOT_CALLED = object()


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


def observed(original: Function, around: Function) -> Function:
    """A function that calls `around(original, ...)`, for a hook that only watches.

    Whether the hook fails before or after its call of `original`, that runs once, and the caller gets what it
    returned or raised. It runs several times in each step, so it has as few frames as it can.
    """

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        returned, raised = _NOT_CALLED, None

        def call(*args: Any, **kwargs: Any) -> Any:
            nonlocal returned, raised
            try:
                returned = original(*args, **kwargs)
            except BaseException as error:
                raised = error
                raise
            return returned

        try:
            try:
                return around(call, *args, **kwargs)
            except Exception as error:
                if error is raised:
                    raise
                report(error)
                if raised is not None:
                    raise raised from raised.__cause__
            return original(*args, **kwargs) if returned is _NOT_CALLED else returned
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            raised = None  # Its traceback leads back here, and that cycle would keep the script's tensors alive.

    return wrapper


def followed_by(original: Function, note: Function) -> Function:
    """A method that calls `note(self, result)` after `original`, which takes no argument. Cheaper than `observed`."""

    def method(self: Any) -> Any:
        try:
            result = original(self)
        except BaseException as error:
            hide_our_frames(error)
            raise
        try:
            note(self, result)
        except Exception as error:
            report(error)
        return result

    return method


def observe(around: Function, original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """One call of `observed`."""
    return observed(original, around)(*args, **kwargs)


def observing(around: Function) -> Function:
    """The hook, for `patch`, with its faults kept in as by `observe`."""
    return functools.partial(observe, around)
