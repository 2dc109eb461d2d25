"""Make steps and phases out of what hooks can see of an unchanged loop.

A cycle runs from one batch to the next. It is validation if a model ran in it and nothing was trained.
"""

import math
import weakref
from collections.abc import Callable
from typing import Any

from profiler_kit.live.recorder import Recorder
from profiler_kit.records import DATA, OTHER


class Cycles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._marks = recorder, recorder.marks
        self._ran = self._trained = self._judged = self._was_validation = self._after_backward = False
        self._loader: dict[str, Any] | None = None
        """The settings of the one that gave this cycle a batch."""

        self._batch_size: int | None = None
        self._cycle_samples = self._step_samples = 0.0
        self._lead: Callable[[], Any] = lambda: None
        self._since_lead: set[int] = set()
        self.saw_forward = self.saw_backward = False

    def before_epoch(self) -> None:
        self.before_batch()
        if not (self._recorder.steps_seen or self.saw_backward):
            self._marks.cut()  # What came before was set-up, such as a look at one batch.
            self.before_batch()

    def before_batch(self) -> None:
        if self._ran:
            self._close()
            self._marks.limit()
        self._after_backward = False
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter(DATA, True)

    def after_batch(self, samples: int | None, loader: dict[str, Any]) -> None:
        self._marks.enter(OTHER)
        if self._loader is None:
            self._loader, self._batch_size = loader, samples
        else:
            self._marks.limit()
        self._cycle_samples += samples or math.nan

    def after_epoch(self) -> None:
        """The wait that found no more batches belongs to the epoch that it ends."""
        if self._loader is None:  # Else the loop reads ahead, and has yet to show what its batches are for.
            if self._was_validation:
                self._marks.leave_out_pinned()
            self._marks.pinned = None
        self._marks.enter(OTHER)

    def forward(self, training: bool, judging: bool = False) -> None:
        """`judging` says that a model under training runs in eval mode, without gradients."""
        if self._judged and training and self._loader is None:
            self._close()  # Without a loader, nothing else ends validation.
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter("forward", True)
        if self._ran:
            self._marks.limit()
        else:
            self._judged = judging
        self._trained = self._trained or training
        self._ran = self.saw_forward = True
        self._after_backward = False

    def before_backward(self) -> None:
        if not self._ran and self._marks.phase == OTHER:
            self._marks.rename("forward")  # A model made of bare tensors.
        elif self._after_backward:
            self._marks.limit()
        if self._recorder.due:
            self._recorder.attend()
        self._marks.enter("backward")
        self._ran = self._trained = self.saw_backward = True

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
        self._trained = True
        self._close()
        if (lead := self._lead()) is optimizer:
            self._recorder.end_step(self._step_samples, skipped)
        elif lead is not None and id(optimizer) not in self._since_lead:
            self._since_lead.add(id(optimizer))
            self._marks.enter(OTHER)
            return
        else:
            self._lead = weakref.ref(optimizer)
            if self._recorder.steps_seen:
                self._marks.cut()
                self._recorder.remark("Another optimizer took over. The steps before and after that are pooled.")
            else:
                self._recorder.end_step(self._step_samples, skipped)
        self._step_samples = 0.0
        self._since_lead.clear()

    def _close(self) -> None:
        recorder, self._was_validation = self._recorder, not self._trained
        if self._was_validation:
            self._marks.leave_out_pinned()
            recorder.validated()
        else:
            self._step_samples += self._cycle_samples
            if self._loader and not recorder.loader:
                recorder.loader, recorder.batch_size = self._loader, self._batch_size
        self._marks.pinned = self._loader = None
        self._cycle_samples = 0.0
        self._ran = self._trained = self._judged = False
