"""Find the steps and phases of an unchanged loop, from the events that hooks report. It knows no framework.

A cycle runs from one batch to the next, and `TRANSITIONS` gives its state. One that ends with nothing trained may be
validation, or work that the step needs, such as a teacher's pass or an agent's acting. `_is_validation` decides.
"""

import math
import sys
import weakref
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from threading import get_ident
from typing import Any

from profiler_kit.core import messages as m
from profiler_kit.core.facts import Loader
from profiler_kit.core.measurement import DATA, EPOCH_START, OTHER
from profiler_kit.runtime.clock import OURS, Part
from profiler_kit.runtime.drivers.length import STEPS_READ, LengthReader
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.loaders import SampleCounter

WAITING = "no model has run"
FROZEN = "only models that are not under training ran, without gradients"
RAN = "a model ran with gradients"
EVALUATED = "the model under training, or a copy of it, ran without gradients"
TRAINED = "something was trained"
TRANSITIONS = {
    WAITING: {"frozen": FROZEN, "pass": RAN, "evaluation": EVALUATED, "training": TRAINED},
    FROZEN: {"frozen": FROZEN, "pass": RAN, "evaluation": EVALUATED, "training": TRAINED},
    RAN: {"frozen": RAN, "pass": RAN, "evaluation": RAN, "training": TRAINED},
    EVALUATED: {"frozen": EVALUATED, "pass": EVALUATED, "evaluation": EVALUATED, "training": TRAINED},
    TRAINED: {"frozen": TRAINED, "pass": TRAINED, "evaluation": TRAINED, "training": TRAINED},
}
"""The end of a cycle leads from any state back to WAITING."""

ENVIRONMENTS = ("gymnasium", "gym", "dm_env")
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
    feeds_training: bool = False
    validates: bool = False
    first_index: Any = None


@dataclass(slots=True)
class _Batches:
    """The batches of one cycle: where the first came from, its size, the samples in all, and the last one's source."""

    epoch: Epoch
    size: int | None
    samples: float
    latest: Epoch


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
        self._length = LengthReader()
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
        self._is_last_batch = False
        """Whether the loader has ended ahead of this cycle, so that no request for a batch marks the cycle's end."""

        self._in_train_mode = self._after_validation = self._validated_in_train_mode = False
        self._evaluated_in = deque([0], maxlen=2)
        self._evaluated_rows: int | None = None
        self.training_rows: int | None = None
        """The first axis of a model's input: in the cycle's first evaluation, and in the first training pass."""

        self._training_loader = self._steps_without_batch = 0
        self._step_samples = 0.0
        self.backward_passes = 0
        self._input_sizes: list[float] = []
        self._tokens: list[int] = []
        self.wants_inputs = self.counts_each_pass = True
        """Each backward pass has a batch of its own, except where models take turns on one, as in a GAN."""

    def is_setting_up(self) -> bool:
        return not self.loop.steps_seen and self.furthest != "backward"

    def before_epoch(self) -> None:
        setting_up = self.is_setting_up()  # Such as a look at one batch.
        if self.state is WAITING and (setting_up or self._just_ended == "epoch"):
            self._batches = None  # No model ran on them.
        self.before_batch(None)
        if setting_up:
            self._clock.skip()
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
        if not epoch.has_begun:
            self._is_last_batch = False
            epoch.has_begun, epoch.feeds_training, epoch.validates = True, False, False
        if self._batches is None:
            self._batches = _Batches(epoch, samples, samples or math.nan, epoch)
        else:
            self._batches.samples += samples or math.nan
            self._batches.latest = epoch
            self._clock.limit()

    def after_epoch(self) -> None:
        """The wait that found no more batches belongs to the epoch that it ends."""
        self._just_ended, self._is_last_batch = "epoch", self._after_validation or self._batches is not None
        self._clock.rename(STARTING)  # It ends the workers, which the next epoch starts again.
        if self._batches is None:  # Else the loop reads ahead, and has yet to show what its batches are for.
            if self._after_validation:
                self._clock.leave_out_pinned()
            self._clock.pinned = None
        self._clock.mark(OTHER)

    def forward(self, in_train_mode: bool, leads: bool = True, event: str = "pass") -> None:
        """In inference without a loader, each call of the model that `leads` begins a step."""
        if (self.inference or self.has_updated) and self.state is not WAITING:
            self._end_step_if_over(self.inference and leads and self._batches is None)
        if self.state is EVALUATED and event == "pass" and (not self._batches or self._batches.latest.validates):
            self._end_cycle(None)  # Where training takes no batch, nothing else ends validation.
        if self.forward_begins_early and self.state is WAITING and self._clock.phase == OTHER and event != "evaluation":
            self._clock.rename("forward")
        if self.loop.due:
            self.loop.between_steps()
        self._clock.pin()
        self._clock.mark("forward")
        if self.state is not WAITING:
            self._clock.limit()
        self.state = TRANSITIONS[self.state][event]
        self._in_train_mode, self._just_ended, self.furthest = in_train_mode, None, self.furthest or "forward"

    def forward_without_gradients(self, in_train_mode: bool, is_trained: bool, rows: int | None = None) -> None:
        """`is_trained` holds for a copy of a model under training too. `rows` is the first axis of its input."""
        if is_trained:
            self.forward(in_train_mode, event="evaluation")
            self._evaluated_rows = self._evaluated_rows or rows
        else:
            self.forward(self._in_train_mode and self.state is not WAITING, event="frozen")
        self.loop.alive()

    def after_evaluation(self) -> None:
        """No loss follows a call without gradients, and an environment's turn may."""
        if self._clock.phase == "forward":
            self._clock.mark(OTHER)

    def inputs(self, samples: int | None, tokens: int) -> None:
        """What the first model was given, in one pass."""
        self.wants_inputs = False
        self._input_sizes.append(samples or math.nan)
        self._tokens.append(tokens)

    def forget_inputs(self, *, only_last: bool, batches_too: bool) -> None:
        """The next pass replaces earlier ones. With `batches_too`, the batches that they took are fetched again."""
        start = -1 if only_last else 0
        del self._input_sizes[start:], self._tokens[start:]
        if batches_too:
            self._step_samples = 0.0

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
            self._clock.skip()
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
        if self.loop.steps_seen < STEPS_READ:
            self._read_stack(samples)
        self.loop.updates_skipped += skipped is True  # By the script's scaler. Ours counts for itself.
        self.loop.end_step(samples, self.update_skipped or skipped, sum(self._tokens))
        self.begin_step()

    def _read_stack(self, samples: float) -> None:
        loop = self.loop
        if loop.steps_seen < 2 and self.furthest != "backward":
            loop.note_loop_code()
        if loop.watched:
            batches = round(samples / loop.batch_size) if loop.batch_size and samples > 0 else 1
            with self._clock.within(OURS):
                loop.ledger.length = self._length.read(loop.loader.epoch_batches, max(1, batches))

    def begin_step(self) -> None:
        self._step_samples, self.backward_passes, self.wants_inputs = 0.0, 0, True
        self._tokens.clear()
        self._input_sizes.clear()
        self.update_skipped = False

    def finish(self) -> None:
        """End the loop. Nothing follows its last validation, which so ends with its last call of the model."""
        if self.loop.steps_seen and self.state not in (WAITING, TRAINED) and self._is_validation(None):
            self._clock.leave_out_calls()
        self.loop.finish()

    def _end_step_if_over(self, is_over: bool) -> None:
        """Without an optimizer, only the next step's first event shows that a step has ended."""
        if not self.marked and (is_over or (self.backward_passes and self.has_updated and self.has_updated())):
            self.end_step()

    def _end_training_cycle(self) -> None:
        if batches := self._batches:
            self.loop.loader = batches.epoch.settings
            batches.latest.feeds_training, batches.latest.validates = True, False
            if batches.epoch.loader_id != self._training_loader:
                self._training_loader, self.loop.batch_size = batches.epoch.loader_id, batches.size
        self.state = TRAINED
        self._end_cycle(None)

    def _end_cycle(self, next_epoch: Epoch | None) -> None:
        self._after_validation = self.state is not TRAINED and self._is_validation(next_epoch)
        if self._after_validation:
            self._validated_in_train_mode = self._in_train_mode
            if self._batches:
                self._batches.latest.validates = True
            if self._is_last_batch:
                self._clock.leave_out_calls()
            else:
                self._clock.leave_out_pinned()
            self.loop.validated()
        elif self._batches:
            self._step_samples += self._batches.samples
        self.state, self._batches, self._clock.pinned, self._evaluated_rows = WAITING, None, None, None
        self._is_last_batch = False

    def _is_validation(self, next_epoch: Epoch | None) -> bool:
        """Whether a cycle that trained nothing was surely validation. In doubt, its time stays in the step."""
        epoch, step = self._batches and self._batches.latest, self.loop.steps_seen
        if self.state is FROZEN:
            return False  # A teacher or an encoder prepares what the steps train on.
        if epoch and (epoch.feeds_training or (epoch.loader_id == self._training_loader and self._in_train_mode)):
            return False  # Losses are added up over several batches, or answers are generated for them.
        goes_on = self._after_validation and self._in_train_mode == self._validated_in_train_mode
        if goes_on or (epoch and epoch is next_epoch):
            return True
        # What remains is one batch of another loader, or calls without a loader.
        if self.state is RAN or self._in_train_mode:
            return False
        if step not in self._evaluated_in:
            self._evaluated_in.append(step)
        if step - 1 in self._evaluated_in:
            return False  # Every step does it.
        return bool(epoch) or not self._may_be_acting()

    def _may_be_acting(self) -> bool:
        """An agent acts, and a language model generates, on fewer samples than either trains on."""
        if not (self._evaluated_rows and self.training_rows) or any(name in sys.modules for name in ENVIRONMENTS):
            return True
        return self._evaluated_rows < self.training_rows
