"""Make steps and phases out of what hooks can see of an unchanged loop.

A cycle runs from one batch to the next. It is validation if a model ran in it and nothing was trained.
"""

import weakref
from collections.abc import Callable
from typing import Any

from profiler_kit.live.recorder import Recorder
from profiler_kit.records import DATA, OTHER


class Cycles:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._marks = recorder, recorder.marks
        self._ran = self._trained = self._judged = self._was_validation = self._after_backward = False
        self._batches: list[tuple[int | None, dict[str, Any]]] = []
        self._samples: int | None = 0
        self._lead: Callable[[], Any] = lambda: None
        self._since_lead: set[int] = set()
        self.saw_forward = self.saw_backward = False

    def before_epoch(self) -> None:
        self.before_batch()
        if not (self._recorder.steps_seen or self.saw_backward):
            self._marks.cut()  # What came before was set-up, such as a look at one batch.
            self._batches = []
            self.before_batch()

    def before_batch(self) -> None:
        if self._ran:
            self._close()
        self._after_backward = False
        self._recorder.attend()
        self._marks.enter(DATA)
        self._marks.pin()

    def after_batch(self, samples: int | None, loader: dict[str, Any]) -> None:
        self._marks.enter(OTHER)
        if len(self._batches) < 10_000:
            self._batches.append((samples, loader))

    def after_epoch(self) -> None:
        """The wait that found no more batches belongs to the epoch that it ends."""
        if not self._batches:  # Else the loop reads ahead, and has yet to show what they are for.
            if self._was_validation:
                self._marks.leave_out_pinned()
            self._marks.unpin()
        self._marks.enter(OTHER)

    def forward(self, *, training: bool, judging: bool) -> None:
        """`judging` says that a model under training runs in eval mode, without gradients."""
        if training and self._judged and not self._batches:
            self._close()  # Without a loader, nothing else ends validation.
        self._recorder.attend()
        self._marks.enter("forward")
        self._marks.pin()
        self._judged = self._judged or (judging and not self._ran)
        self._trained = self._trained or training
        self._ran = self.saw_forward = True
        self._after_backward = False

    def before_backward(self) -> None:
        if not self._ran and self._marks.phase == OTHER:
            self._marks.rename("forward")  # A model made of bare tensors.
        self._recorder.attend()
        self._marks.enter("backward")
        self._ran = self._trained = self.saw_backward = True

    def after_backward(self) -> None:
        self._marks.enter(OTHER)
        self._after_backward = True

    def before_update(self, optimizer: Any) -> None:
        if not self._after_backward and optimizer is self._lead():
            self._recorder.attend()
        self.enter_update()

    def enter_update(self) -> None:
        if self._after_backward:
            self._marks.rename("update")  # Unscaling and clipping.
        self._after_backward = False
        self._marks.enter("update")

    def after_update(self, optimizer: Any, skipped: Any) -> None:
        """Of several optimizers, the one that updates most often ends the steps."""
        self._trained = True
        self._close()
        lead = self._lead()
        if lead is not optimizer and lead is not None and id(optimizer) not in self._since_lead:
            self._since_lead.add(id(optimizer))
            self._marks.enter(OTHER)
            return
        if lead is optimizer or not self._recorder.steps_seen:
            self._recorder.end_step(self._samples, skipped)
        else:
            self._marks.cut()
            self._recorder.remark("Another optimizer took over. The steps before and after that are pooled.")
        self._lead, self._samples = weakref.ref(optimizer), 0
        self._since_lead.clear()

    def _close(self) -> None:
        self._was_validation = not self._trained
        if self._was_validation:
            self._marks.leave_out_pinned()
            self._recorder.validated()
        else:
            self._count_samples()
        self._marks.unpin()
        self._batches = []
        self._ran = self._trained = self._judged = False

    def _count_samples(self) -> None:
        recorder = self._recorder
        for samples, loader in self._batches:
            self._samples = None if samples is None or self._samples is None else self._samples + samples
            if not recorder.loader:
                recorder.loader, recorder.batch_size = loader, samples
