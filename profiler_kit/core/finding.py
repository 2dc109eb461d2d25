"""A diagnosis, from timings or from a trace."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    """`code` is for scripts. `message` gives the evidence and the next thing to try."""

    code: str
    message: str
