"""Find the steps and phases of an unchanged loop, from the events that hooks report. It knows no framework.

A cycle runs from one batch to the next, and `TRANSITIONS` gives its state. One that ends with nothing trained may be
validation, or work that the step needs, such as a teacher's pass. `_is_validation` decides.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from profiler_kit.core import messages as m
from profiler_kit.core.facts import Loader
from profiler_kit.core.measurement import DATA, EPOCH_START, OTHER
from profiler_kit.runtime.clock import Part
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.loaders import SampleCounter

WAITING = "no model has run"
RAN = "a model ran"
EVALUATED = "the model under training ran first, and without gradients"
TRAINED = "something was trained"
TRANSITIONS = {
    WAITING: {"pass": RAN, "evaluation": EVALUATED, "training": TRAINED},
    RAN: {"pass": RAN, "evaluation": RAN, "training": TRAINED},
    EVALUATED: {"pass": EVALUATED, "evaluation": EVALUATED, "training": TRAINED},
    TRAINED: {"pass": TRAINED, "evaluation": TRAINED, "training": TRAINED},
}
"""The end of a cycle leads from any state back to WAITING."""

STARTING = Part(DATA, EPOCH_START)
PASSES_TO_WARN, PASSES_TO_GIVE_UP = 16, 1024
NO_UPDATE = (
    "No step has ended after {} backward passes: no optimizer took a step, and no weight was seen to change. Unless "
    "the script accumulates over more, put one step into a function and name it, as in `--step-fn train_step`."
)


@dataclass(eq=False)
class Epoch:
    """One pass through a loader."""

    loader_id: int = 0
    settings: Loader = field(default_factory=Loader)
    sizes: deque[int | None] = field(default_factory=deque)
    """Of the batches that it has been asked for and has not yet given."""

    counter: SampleCounter | None = None
    has_begun: bool = False
    first_index: Any = None


@dataclass(slots=True)
class _Batches:
    """The batches of one cycle: where the first came from, its size, and the samples in all."""

    epoch: Epoch
    size: int | None
    samples: float


class _LeadOptimizer:
    """Of several optimizers, the one that updates most often ends the steps."""

    def __init__(self) -> None:
        self.get: Callable[[], Any] = lambda: None
        self._others: set[int] = set()

    def leads(self, optimizer: Any) -> bool:
        """Whether this optimizer ends steps. Another takes over when it updates twice since the lead did."""
        if (lead := self.get()) is not optimizer:
            if lead is not None and id(optimizer) not in self._others:
                self._others.add(id(optimizer))
                return False
            self.get = weakref.ref(optimizer)
        self._others.clear()
        return True


class StepFinder:
    def __init__(self, loop: UserLoop) -> None:
        self.loop, self._clock, self._lead = loop, loop.clock, _LeadOptimizer()
        self.main: int | None = get_ident()
        self.thread: int | None = self.main
        """The one that is watched. None inside a loader or backward, whose own doings are no phases."""

        self.marked = self.inference = False
        """Whether `--step-fn` ends the steps, and whether there is only forward."""

        self.has_updated: Callable[[], bool] | None = None
        """Where no optimizer is used: whether the weights have changed since the step began."""

        self.after_backward_comes = OTHER
        self.forward_begins_early = False
        """Whether the lines before the first model's call are forward."""

        self.update_skipped = False
        """Whether our own scaler has left out an update in this step."""

        self.state = WAITING
        self.furthest: str | None = None
        """How far any step has got: `forward` or `backward`."""

        self._just_ended: str | None = None
        """`backward` or `epoch`, if the latest event ended one."""

        self._batches: _Batches | None = None
        self._in_train_mode = self._after_validation = False
        self._evaluated_in: deque[int] = deque(maxlen=2)
        self._training_loader = self._steps_without_batch = 0
        self._step_samples = 0.0
        self.backward_passes = self._tokens = 0
        self._input_sizes: list[float] = []
        self.wants_inputs = self.counts_each_pass = True
        """Each backward pass has a batch of its own, except where models take turns on one, as in a GAN."""

    def before_epoch(self) -> None:
        setting_up = not self.loop.steps_seen and self.furthest != "backward"  # Such as a look at one batch.
        if self.state is WAITING and (setting_up or self._just_ended == "epoch"):
            self._batches = None  # No model ran on them.
        self.before_batch(None)
        if setting_up:
            self._clock.cut()
            self._step_samples = 0.0
            self.before_batch(None)

    def before_batch(self, epoch: Epoch | None) -> None:
        if (self.inference or self.has_updated) and self.state is not WAITING:
            self._end_step_if_over(self.inference)
        if self.state is not WAITING:
            self._end_cycle(epoch)
            self._clock.limit()
        self._just_ended = None
        if self.loop.due:
            self.loop.between_steps()
        self._clock.pin()
        self._clock.mark(DATA if epoch and epoch.has_begun else STARTING)

    def after_batch(self, samples: int | None, epoch: Epoch) -> None:
        self._clock.mark(OTHER)
        epoch.has_begun = True
        if self._batches is None:
            self._batches = _Batches(epoch, samples, samples or math.nan)
        else:
            self._batches.samples += samples or math.nan
            self._clock.limit()

    def after_epoch(self) -> None:
        """The wait that found no more batches belongs to the epoch that it ends."""
        self._just_ended = "epoch"
        self._clock.rename(STARTING)  # It ends the workers, which the next epoch starts again.
        if self._batches is None:  # Else the loop reads ahead, and has yet to show what its batches are for.
            if self._after_validation:
                self._clock.leave_out_pinned()
            self._clock.pinned = None
        self._clock.mark(OTHER)

    def forward(self, in_train_mode: bool, evaluating: bool = False, leads: bool = True) -> None:
        """`evaluating` says that a model under training runs without gradients.

        In inference without a loader, each call of the model that `leads` begins a step.
        """
        if (self.inference or self.has_updated) and self.state is not WAITING:
            self._end_step_if_over(self.inference and leads and self._batches is None)
        if self.state is EVALUATED and not evaluating and self._batches is None:
            self._end_cycle(None)  # Without a loader, nothing else ends validation.
        if self.forward_begins_early and self.state is WAITING and self._clock.phase == OTHER and not evaluating:
            self._clock.rename("forward")
        if self.loop.due:
            self.loop.between_steps()
        self._clock.pin()
        self._clock.mark("forward")
        if self.state is not WAITING:
            self._clock.limit()
        self.state = TRANSITIONS[self.state]["evaluation" if evaluating else "pass"]
        self._in_train_mode, self._just_ended, self.furthest = in_train_mode, None, self.furthest or "forward"

    def inputs(self, samples: int | None, tokens: int) -> None:
        """What the first model was given, in one pass."""
        self.wants_inputs = False
        self._input_sizes.append(samples or math.nan)
        self._tokens += tokens

    def before_backward(self, into_weights: bool) -> None:
        if self.inference:
            self.inference = False
            self.loop.restart()
        again = self._just_ended == "backward"
        if (self.state is WAITING and self._clock.phase == OTHER) or (again and self.has_updated):
            self._clock.rename("forward")  # A model made of bare tensors.
        if again:
            self._clock.limit()
            self._end_step_if_over(False)
        if self.loop.steps_seen < 2:
            self.loop.note_loop_code()
        if self.loop.due:
            self.loop.between_steps()
        self._clock.mark("backward")
        self.state = TRANSITIONS[self.state]["training" if into_weights or self._in_train_mode else "pass"]
        self.furthest = "backward"

    def after_backward(self) -> None:
        self._clock.mark(self.after_backward_comes)
        self._just_ended, self.wants_inputs = "backward", self.counts_each_pass and len(self._input_sizes) < 10_000
        self.backward_passes += 1
        if self.backward_passes == PASSES_TO_WARN and not (self.loop.steps_seen or self.loop.has_stopped):
            self.loop.tell(m.Warn(NO_UPDATE.format(PASSES_TO_WARN)))
        elif self.backward_passes == PASSES_TO_GIVE_UP and not self.loop.steps_seen:
            self.loop.fail(NO_UPDATE.format(PASSES_TO_GIVE_UP))

    def before_update(self, optimizer: Any, phase: str = "update") -> None:
        if self._just_ended != "backward" and optimizer is self._lead.get():
            self.loop.between_steps()
        self._just_ended = None
        self._clock.mark(phase)

    def after_update(self, optimizer: Any, skipped: Any = False) -> None:
        lead = self._lead.get()
        self._end_training_cycle()
        if self.marked or not self._lead.leads(optimizer):
            self._clock.mark(OTHER)
        elif lead is optimizer or not self.loop.steps_seen:
            self.end_step(skipped)
        else:
            self._clock.cut()
            self.loop.remark("Another optimizer took over. The steps before and after that are pooled.")
            self.begin_step()

    def end_step(self, skipped: Any = False) -> None:
        if self.state is not WAITING or self._batches:
            self._end_training_cycle()
        # A loop that reads ahead takes one step without a batch. With more, batches come from elsewhere.
        self._steps_without_batch = 0 if self._step_samples else self._steps_without_batch + 1
        samples = self._step_samples if self._steps_without_batch < 2 and self._training_loader else math.nan
        if math.isnan(samples) and self._input_sizes and not math.isnan(samples := sum(self._input_sizes)):
            self.loop.batch_size = int(self._input_sizes[0])
        if self.loop.steps_seen < 2 and self.furthest != "backward":
            self.loop.note_loop_code()
        self.loop.updates_skipped += skipped is True  # By the script's scaler. Ours counts for itself.
        self.loop.end_step(samples, self.update_skipped or skipped, self._tokens)
        self.begin_step()

    def begin_step(self) -> None:
        self._step_samples, self._tokens, self.backward_passes, self.wants_inputs = 0.0, 0, 0, True
        self._input_sizes.clear()
        self.update_skipped = False

    def _end_step_if_over(self, is_over: bool) -> None:
        """Without an optimizer, only the next step's first event shows that a step has ended."""
        if not self.marked and (is_over or (self.backward_passes and self.has_updated and self.has_updated())):
            self.end_step()

    def _end_training_cycle(self) -> None:
        if batches := self._batches:
            self.loop.loader = batches.epoch.settings
            if batches.epoch.loader_id != self._training_loader:
                self._training_loader, self.loop.batch_size = batches.epoch.loader_id, batches.size
        self.state = TRAINED
        self._end_cycle(None)

    def _end_cycle(self, next_epoch: Epoch | None) -> None:
        self._after_validation = self.state is not TRAINED and self._is_validation(next_epoch)
        if self._after_validation:
            self._clock.leave_out_pinned()
            self.loop.validated()
        elif self._batches:
            self._step_samples += self._batches.samples
        self.state, self._batches, self._clock.pinned = WAITING, None, None

    def _is_validation(self, next_epoch: Epoch | None) -> bool:
        """Whether a cycle was validation: its loader is asked again at once, or only some steps evaluate the model."""
        epoch, step = self._batches and self._batches.epoch, self.loop.steps_seen
        if epoch and epoch.loader_id == self._training_loader and self._in_train_mode and self.state is RAN:
            return False  # Losses are added up over several batches.
        if self._after_validation or (epoch and epoch is next_epoch):
            return True
        if self.state is RAN:
            return False
        if step not in self._evaluated_in:
            self._evaluated_in.append(step)
        in_every_step = step - 1 in self._evaluated_in
        if in_every_step and epoch is None and not self._in_train_mode:
            self._clock.rename_pinned("forward", OTHER)  # An agent acts, say. The environment's turn follows.
        return not in_every_step
