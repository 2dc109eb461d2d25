"""The plain values in which a workload and a script differ. Unlike `subject.py`, the policies may import this."""

from typing import NamedTuple

from profiler_kit.core.config import Config
from profiler_kit.measure.request.study import Study


class Traits(NamedTuple):
    knows_batch_size: bool
    counts_layouts: bool
    """Whether each trial tells if it has convolutions."""

    sets_any_framework: bool
    """Whether settings reach a Keras or Paddle model. A script's cannot be patched from outside."""

    shows_mistakes: bool
    """Whether its trials look for known mistakes, which `tune` may then take out."""

    takes_patches: bool
    may_override_settings: bool
    has_strict_reference: bool
    """Whether the numerical check's reference runs in strict fp32, and not as it is written."""

    forks_after_import: bool
    """Whether its trials share one import of the framework."""

    has_long_trials: bool
    """Whether later steps may do other work than the first."""

    logs_lines_run: bool
    prints_traceback: bool
    checking: str
    """What the status line says before the first trial."""

    untimed: tuple[str, str]
    """What takes time beside the timed steps: of one config, and of a comparison."""

    scope: str | None
    loader_scope: str | None
    """What a step is, and what it is once a config has a loader. None keeps what the run says."""


WORKLOAD = Traits(
    knows_batch_size=True,
    counts_layouts=True,
    sets_any_framework=True,
    shows_mistakes=False,
    takes_patches=False,
    may_override_settings=False,
    has_strict_reference=True,
    forks_after_import=True,
    has_long_trials=False,
    logs_lines_run=False,
    prints_traceback=False,
    checking="starting the framework",
    untimed=("warm-up", "warm-up"),
    scope=None,
    loader_scope=(
        "A step is forward with the loss, backward and the optimizer update, or forward alone for inference. Where a "
        "config has a data phase, that is the wait for the loader's next batch and its move to the device."
    ),
)
SCRIPT = Traits(
    knows_batch_size=False,
    counts_layouts=False,
    sets_any_framework=False,
    shows_mistakes=True,
    takes_patches=True,
    may_override_settings=True,
    has_strict_reference=False,
    forks_after_import=False,
    has_long_trials=True,
    logs_lines_run=True,
    prints_traceback=True,
    checking="checking the script",
    untimed=("starting the script and warm-up", "starting the script many times, often a minute or more, and warm-up"),
    scope=(
        "Timed in the user's own script. A step is all that happens from one update to the next, data loading "
        "included. Validation, warm-up and the traced steps are left out."
    ),
    loader_scope=None,
)


def traits_of(measured: Study | Config) -> Traits:
    return SCRIPT if measured.script else WORKLOAD
