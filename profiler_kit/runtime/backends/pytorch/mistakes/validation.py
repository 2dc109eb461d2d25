"""Look at one pass of validation: where the script makes it, and what it keeps for a backward that never comes."""

from typing import Any

import torch

from profiler_kit.core.facts import ValidationPass
from profiler_kit.runtime import places
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.faults import Function

ATTEMPTS = 3


class ValidationProbe:
    """Only what follows a pass shows that it was validation. So it inspects the pass after one that was."""

    def __init__(self, models: Models) -> None:
        self._models, self._steps = models, models.steps
        self._attempts = 0
        self._latest: tuple[tuple[int, int], ValidationPass] | None = None
        self._found: ValidationPass | None = None

    def take(self) -> ValidationPass | None:
        """The pass, once."""
        found, self._found = self._found, None
        return found

    def _progress(self) -> tuple[int, int]:
        return self._steps.loop.steps_seen, self._steps.backward_passes

    def validated(self) -> None:
        if self._latest and self._latest[0] == self._progress():  # Nothing was trained since.
            self._found, self._attempts = self._latest[1], ATTEMPTS
        elif self._attempts < ATTEMPTS and self._models.inspect is None and self._steps.loop.steps_seen:
            self._attempts += 1
            self._models.inspect = self._inspect
        self._latest = None

    def _inspect(self, model: Model, call: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self._models.inspect = None
        live_bytes = self._steps.loop.recorder.telemetry.live_bytes
        before, graphs = live_bytes(), self._steps.loop.observer.graphs()
        output = call(*args, **kwargs)
        tensors, graph_bytes = nest.tensors(output), None
        has_graph = torch.is_grad_enabled() and any(each.grad_fn for each in tensors)
        if has_graph and graphs == self._steps.loop.observer.graphs():  # Compiling takes memory too.
            graph_bytes = max(0, live_bytes() - before - sum(each.numel() * each.element_size() for each in tensors))
        self._latest = self._progress(), ValidationPass(places.of_call(places.users_frame()), graph_bytes)
        return output
