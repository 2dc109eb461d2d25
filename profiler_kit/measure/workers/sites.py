"""Where workers run: on this machine, or on the nodes of a cluster."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import Plan

Answer = TypeVar("Answer", bound=m.Message)
Item = TypeVar("Item")


class SiteLost(Exception):
    """The node went away. What ran there says nothing of the config."""


class NoSiteLeft(Exception):
    """Says why, in a sentence."""


class Worker(Protocol):
    uploads: list[str]
    """Once it is closed, those of its script that were held back."""

    def ask(self, request: m.Message, expected: type[Answer]) -> Answer: ...
    def last_output(self) -> str | None: ...
    def close(self) -> object: ...


@dataclass(eq=False)
class HeldTrial:
    """A script that has started, and waits before its first step."""

    key: object
    worker: Worker
    cards: dict[str, nvml.CardState]
    """As they were before it started."""

    start_s: float = 0.0


class Site(Protocol):
    """One machine."""

    scratch: Path
    """A folder on the parent's machine."""

    node: str | None
    reserved_cores: int | None
    held: list[HeldTrial]

    def worker(
        self,
        framework: str,
        env: dict[str, str],
        plan: Plan,
        timeout_s: float,
        log: Path | None = None,
        lifetime_s: float = math.inf,
    ) -> Worker:
        """It times out after `timeout_s` without progress, and after `lifetime_s` in any case."""

    def call(self, function: Callable[..., Item], *arguments: Any) -> Item:
        """Run a function of ours there."""


class Sites(Protocol):
    notes: list[str]

    def use(self, action: Callable[[Site], Item]) -> Item:
        """Give `action` a site to itself. If that is lost, the action starts over on another."""

    def each(self, action: Callable[[Item], object], items: Iterable[Item]) -> None:
        """Side by side where there are several sites, though only one runs Python at a time."""


class Here:
    def __init__(self, site: Site) -> None:
        self._site = site
        self.notes: list[str] = []

    def use(self, action: Callable[[Site], Item]) -> Item:
        return action(self._site)

    def each(self, action: Callable[[Item], object], items: Iterable[Item]) -> None:
        for item in items:
            action(item)
