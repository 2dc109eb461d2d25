"""Make steps and phases out of what hooks can see of an unchanged loop.

A cycle runs from one batch to the next. One in which a model ran and nothing was trained may be validation, or
work that the step needs, such as a teacher's pass. It is taken for validation if its loader is asked again at once,
or if the trained model ran without gradients and does not do so in every step.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from profiler_kit.core.result import DATA, OTHER
from profiler_kit.runtime.loaders import SampleCounter
from profiler_kit.runtime.recorder import Recorder


class Epoch:
    """One pass through a loader."""

    def __init__(self) -> None:
        self.loader_id = 0
        self.settings: dict[str, Any] = {}
        self.sizes: deque[int | None] = deque()
        """Of the batches that it has been asked for and has not yet given."""

        self.counter: SampleCounter | None = None


class Cycles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._marks = recorder, recorder.marks
        self._ran = self._trained = self._in_train_mode = self._judged = False
        self._was_validation = self._after_backward = self._exhausted = self._judged_each_step = False
        self._judged_at = -2
        self._epoch: Epoch | None = None
        """The one that gave this cycle its first batch."""

        self._batch_size: int | None = None
        self._cycle_samples = self._step_samples = 0.0
        self._steps_without_batch = self._training_loader = 0
        self._lead: Callable[[], Any] = lambda: None
        self._since_lead: set[int] = set()
        self.saw_forward = self.saw_backward = False

    def before_epoch(self) -> None:
        is_set_up = not (self._recorder.steps_seen or self.saw_backward)  # Such as a look at one batch.
        if not self._ran and (is_set_up or self._exhausted):
            self._epoch, self._cycle_samples = None, 0.0  # No model ran on those batches.
        self._exhausted = False
        self.before_batch(None)
        if is_set_up:
            self._marks.cut()
            self._step_samples = 0.0
            self.before_batch(None)

    def before_batch(self, epoch: Epoch | None) -> None:
        if self._ran:
            self._close(epoch)
            self._marks.limit()
        self._after_backward = False
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter(DATA, True)

    def after_batch(self, samples: int | None, epoch: Epoch) -> None:
        self._marks.enter(OTHER)
        if self._epoch is None:
            self._epoch, self._batch_size = epoch, samples
        else:
            self._marks.limit()
        self._cycle_samples += samples or math.nan

    def after_epoch(self) -> None:
        """The wait that found no more batches belongs to the epoch that it ends."""
        self._exhausted = True
        if self._epoch is None:  # Else the loop reads ahead, and has yet to show what its batches are for.
            if self._was_validation:
                self._marks.leave_out_pinned()
            self._marks.pinned = None
        self._marks.enter(OTHER)

    def forward(self, in_train_mode: bool, judging: bool = False) -> None:
        """`judging` says that a model under training runs without gradients."""
        if self._judged and not judging and self._epoch is None:
            self._close(None)  # Without a loader, nothing else ends validation.
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter("forward", True)
        if self._ran:
            self._marks.limit()
        else:
            self._judged = judging
        self._in_train_mode = in_train_mode
        self._ran = self.saw_forward = True
        self._after_backward = False

    def before_backward(self, into_weights: bool) -> None:
        if not self._ran and self._marks.phase == OTHER:
            self._marks.rename("forward")  # A model made of bare tensors.
        elif self._after_backward:
            self._marks.limit()
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter("backward")
        self._trained = self._trained or into_weights or self._in_train_mode
        self._ran = self.saw_backward = True

    def after_backward(self) -> None:
        self._marks.enter(OTHER)
        self._after_backward = True

    def before_update(self, optimizer: Any) -> None:
        if self._after_backward:
            self._after_backward = False
            self._marks.rename("update")  # Unscaling and clipping.
            if not self._marks.on_phase:
                return
        elif optimizer is self._lead():
            self._recorder.attend()
        self._marks.enter("update")

    def after_update(self, optimizer: Any, skipped: Any) -> None:
        """Of several optimizers, the one that updates most often ends the steps."""
        recorder, epoch, self._trained = self._recorder, self._epoch, True
        if epoch and epoch.loader_id != self._training_loader:
            self._training_loader = epoch.loader_id
            recorder.loader, recorder.batch_size = epoch.settings, self._batch_size
        self._close(None)
        lead = self._lead()
        if lead is not optimizer:
            if lead is not None and id(optimizer) not in self._since_lead:
                self._since_lead.add(id(optimizer))
                self._marks.enter(OTHER)
                return
            self._lead = weakref.ref(optimizer)
        # A loop that reads ahead takes one step without a batch. With more, batches come from elsewhere.
        self._steps_without_batch = 0 if self._step_samples else self._steps_without_batch + 1
        if lead is optimizer or not recorder.steps_seen:
            recorder.end_step(self._step_samples if self._steps_without_batch < 2 else math.nan, skipped)
        else:
            self._marks.cut()
            recorder.remark("Another optimizer took over. The steps before and after that are pooled.")
        self._step_samples = 0.0
        self._since_lead.clear()

    def _close(self, asked: Epoch | None) -> None:
        self._was_validation = not self._trained and self._is_validation(asked)
        if self._was_validation:
            self._marks.leave_out_pinned()
            self._recorder.validated()
        else:
            self._step_samples += self._cycle_samples
        self._marks.pinned = self._epoch = None
        self._cycle_samples = 0.0
        self._ran = self._trained = self._judged = False

    def _is_validation(self, asked: Epoch | None) -> bool:
        epoch, step = self._epoch, self._recorder.steps_seen
        if epoch and epoch.loader_id == self._training_loader and self._in_train_mode and not self._judged:
            return False  # Losses are added up over several batches.
        if self._was_validation or (epoch and epoch is asked):
            return True
        if not self._judged:
            return False
        if step != self._judged_at:
            self._judged_each_step, self._judged_at = step == self._judged_at + 1, step
        if self._judged_each_step and epoch is None and not self._in_train_mode:
            self._marks.rename_pinned("forward", OTHER)  # An agent acts, say. The environment's turn follows.
        return not self._judged_each_step
