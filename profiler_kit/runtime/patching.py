"""Put a function of ours around one of a framework's."""

import functools
from collections.abc import Callable
from typing import Any


def patch(owner: Any, name: str, around: Callable[..., Any]) -> Callable[[], None]:
    """Each call becomes `around(original, *args, **kwargs)`. Gives the function that undoes this."""
    own = vars(owner).get(name)
    setattr(owner, name, wrapped(getattr(owner, name), around))
    return lambda: delattr(owner, name) if own is None else setattr(owner, name, own)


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
