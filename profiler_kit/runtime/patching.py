"""Put a function of ours around one of a framework's."""

import functools
from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Each call becomes `around(original, *args, **kwargs)`. Gives the function that undoes this."""
    # Past the owner's `__setattr__`: Keras's tracks what it is given.
    kind: Any = type(owner) if isinstance(owner, type) else object
    own, ours = vars(owner).get(name), wrapped(getattr(owner, name), around)
    kind.__setattr__(owner, name, ours)

    def undo() -> None:
        if vars(owner).get(name) is ours:  # Else the user's code has replaced it since.
            kind.__delattr__(owner, name) if own is None else kind.__setattr__(owner, name, own)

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
    """The script's tracebacks read as they do without us."""
    link = error.__traceback__
    while link and str(link.tb_frame.f_globals.get("__package__")).startswith(__package__):
        link = link.tb_next
    error.__traceback__ = link
