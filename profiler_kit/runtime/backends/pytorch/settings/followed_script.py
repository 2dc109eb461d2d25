"""A running script, as a setting sees it: where the setting can act, and what the first steps showed."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Place
from profiler_kit.core.messages import Started
from profiler_kit.core.options import flag_of
from profiler_kit.runtime.backends.pytorch import patches, tracing
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import Function


class FollowedScript:
    models: Models
    """Set once the hooks are installed."""

    started: Started
    called: list[Model]
    """Both are set before the settings are verified."""

    def __init__(self, steps: StepFinder, config: Config, *, checks_numerics: bool) -> None:
        self.steps, self.config, self.checks_numerics = steps, config, checks_numerics
        self.runs_eagerly = self.ran_compiled = False
        self.first_steps = ExitStack()
        """Closed after the first steps, so that the patches in it cost the timed steps nothing."""

        self.on_new_model: list[Callable[[nn.Module], object]] = []
        self.on_failed_model: list[Callable[[nn.Module], object]] = []
        self.wrappers: list[Callable[[Config, Model, nn.Module, Function], Function | None]] = []
        """At a model's first call on a device, each may give a `wrapper(call, *args, **kwargs)`. Innermost first."""

        self.taken_out: dict[str, list[Place]] = {}
        self._before_updates: list[Callable[[Any, bool], object]] = []
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    def take_out(self, setting: str, place: Place | None) -> None:
        """Note a call that a setting keeps from taking effect. One in a library has no place."""
        known = self.taken_out.setdefault(setting, [])
        known += [place] if place and place not in known else []

    def before_updates(self, callback: Callable[[Any, bool], object]) -> None:
        """Call back before each update, with the optimizer and whether this is one of its first updates."""
        if not self._before_updates:  # One hook serves all, since each costs time in every step.
            patches.before_any_update(self._before_update)
        self._before_updates.append(callback)

    def _before_update(self, optimizer: Any) -> None:
        if is_early := optimizer not in self._stepped or self.steps.loop.steps_seen < 2:  # A model may be found late.
            self._stepped.add(optimizer)
        for callback in self._before_updates:
            callback(optimizer, is_early)

    def out_of_reach(self, name: str) -> Iterator[str]:
        """The reason, if there is no model whose calls the setting could wrap."""
        if not self.called:
            what = "its compiled function calls the model" if tracing.graphs() else "no call of an nn.Module was seen"
            yield f"{flag_of(name)} {getattr(self.config, name)} cannot be applied to this script: {what}."

    def has_its_own(self, name: str, value: str, words: str) -> str:
        """The reason, for a setting to which the script gives this value itself."""
        if (asked := getattr(self.config, name)) == value:
            return f"The script already uses {words}."
        return f"The script overrides {flag_of(name)} {asked} with its own {words}. Vary its option with --arg."
