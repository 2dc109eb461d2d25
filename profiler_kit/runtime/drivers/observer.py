"""Find out what a loop of the user's own runs with. As it stands, this suits a loop in any framework or none."""

import platform
import sys
from collections.abc import Callable
from typing import Any

from profiler_kit.core.config import UNKNOWN
from profiler_kit.core.facts import Facts
from profiler_kit.core.messages import Started
from profiler_kit.core.work import Padding
from profiler_kit.runtime.device import Device

QUEUED = (
    "The device works through a queue, and these are the host's times. The mean step holds, but a phase may be "
    "charged for work that an earlier one queued."
)


class Observer:
    def describe(self, started: Started) -> Device:
        """Fill in what the first step has shown, and give the device that it ran on."""
        started.versions["python"] = platform.python_version()
        started.settings.framework = UNKNOWN
        if "jax" in sys.modules or "paddle" in sys.modules:
            started.remarks.append("These are the host's times. On a GPU, wait for it at the end of each phase.")
        return Device()

    def verify(self, started: Started) -> None:
        """Add what became of the settings that were applied to a script."""

    def validated(self) -> None:
        """The latest passes were validation."""

    def later_facts(self) -> Facts | None:
        """What shows only after the warm-up, if anything has."""
        return None

    def is_finite(self) -> bool:
        """Whether the latest loss is finite."""
        return True

    def loads_unseen(self) -> str | None:
        """What may load data in the background, other than a DataLoader's workers."""
        return "the framework"

    def empty_queue(self) -> None:
        """Throw away the batches that the loader has ready, at its next batch."""

    def sampler(self) -> Any:
        """What samples the training for the numerical check. Only a torch script has one."""
        return None

    def switcher(self) -> Any:
        """What switches its settings between two steps. Only a torch script has one."""
        return None

    def graphs(self) -> int:
        """A number that moves whenever something is compiled."""
        return 0

    def begin_survey(self) -> None:
        """Start to inspect the second step, which may slow it."""

    def end_survey(self, started: Started) -> None:
        """Add what was learned. This is called even where no step could be spared."""

    def start_counting(self, started: Started, phase: Callable[[], str]) -> bool:
        """Follow the next step operator by operator, for its FLOPs and its tensors. False if that cannot be done."""
        why = "In a loop of your own, only torch's operators can be followed."
        started.unavailable = {"mfu": why, "tensor_memory": why}
        return False

    def count_again(self, started: Started, phase: Callable[[], str]) -> bool:
        """As `start_counting`, for a step after the warm-up."""
        return False

    def padding(self, tokens_so_far: int) -> Padding | None:
        """Of the timed steps, which had this many tokens. Call it after each block."""
        return None

    def trained_parameters(self) -> int | None:
        """The parameters that have been trained at any time so far."""
        return None

    def discard_flop_count(self) -> None:
        """Discard the FLOP count under way, since the code that is running is no part of a step."""

    def stop_counting(self) -> bool:
        """Stop following operators. False if that has to be tried again after the next step."""
        return True

    def add_counts(self, started: Started) -> bool:
        """Add the counted step's FLOPs and tensors. False if the count was discarded."""
        return False

    def kept(self) -> str | None:
        """What the counted step made that is still alive, in words."""
        return None

    def close(self) -> None:
        """Remove the hooks from the framework."""
