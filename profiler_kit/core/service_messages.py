"""The messages of the processes that serve a run and measure nothing: the launchers, and MLflow's client."""

from typing import Any

from msgspec import field

from profiler_kit.core.messages import Message


class Launch(Message):
    """To a launcher: start a worker. The worker's socket and its terminal follow this message."""


class Launched(Message):
    pid: int


class Reap(Message):
    """To a launcher: end a worker and all that it started."""

    pid: int


class Close(Message):
    """To a launcher: the parent needs it no more, and lives on."""


class Reaped(Message):
    exit_code: int
    """Negative for a signal."""

    uploads: list[str] = field(default_factory=list)
    """The writes to remote stores that a script's trial tried, and that were held back."""


class TrackingRequest(Message):
    """To the process that holds MLflow's client."""

    action: str
    arguments: dict[str, Any]


class Tracked(Message):
    result: Any = None
    error: str | None = None
    store_failed: bool = False
    foreign_store: bool = False
