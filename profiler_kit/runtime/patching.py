"""Wrap a framework's functions, and undo that."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_installing: list[ExitStack] = []


@contextmanager
def all_or_nothing() -> Iterator[None]:
    """If the block raises, its patches are undone, the last first."""
    with ExitStack() as stack:
        with undone_by(stack):
            yield
        undo_on_failure(stack.pop_all().close)  # An enclosing block may still fail.


@contextmanager
def undone_by(stack: ExitStack) -> Iterator[None]:
    """The block's patches last until `stack` closes."""
    _installing.append(stack)
    try:
        yield
    finally:
        _installing.pop()


def undo_on_failure(undo: Callable[[], object]) -> None:
    """For a change within `all_or_nothing` that is no patch."""
    if _installing:
        _installing[-1].callback(undo)


def patch(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Each call becomes `around(original, *args, **kwargs)`. Gives the function that undoes this."""
    return replace(owner, name, wrapped(getattr(owner, name), around))


def replace(owner: Any, name: str, value: Any) -> Callable[[], None]:
    # Past the owner's `__setattr__`: Keras's tracks what it is given.
    kind: Any = type(owner) if isinstance(owner, type) else object
    own = vars(owner).get(name)
    kind.__setattr__(owner, name, value)

    def undo() -> None:
        if vars(owner).get(name) is value:  # Else the user's code has replaced it since.
            kind.__delattr__(owner, name) if own is None else kind.__setattr__(owner, name, own)

    undo_on_failure(undo)
    return undo


def wrapped(original: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise

    return wrapper


def hide_our_frames(error: BaseException) -> None:
    """Remove profkit's frames from the script's tracebacks."""
    link = error.__traceback__
    while link and is_our_frame(link.tb_frame):
        link = link.tb_next
    error.__traceback__ = link


def is_our_frame(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__package__")).startswith(__package__)
