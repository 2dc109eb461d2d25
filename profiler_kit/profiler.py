"""Profile a loop of your own, with marks that you set."""

import atexit
import logging
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar

from profiler_kit.core import values
from profiler_kit.core.config import script_config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.facts import Loader
from profiler_kit.core.lines import allow_sampling
from profiler_kit.core.measurement import DATA, OTHER, PHASES
from profiler_kit.core.provenance import code_at
from profiler_kit.core.result import Run
from profiler_kit.core.wall_time import CHECKPOINTS
from profiler_kit.measure.commands.watching.session import Session, read_watch_options
from profiler_kit.reports import notebook, runs, terminal
from profiler_kit.runtime import loaders
from profiler_kit.runtime.clock import VALIDATION, Call
from profiler_kit.runtime.drivers.observers import observer_of_imports
from profiler_kit.runtime.drivers.user_loop import UserLoop

Batch = TypeVar("Batch")

_PHASES = (*PHASES, VALIDATION, CHECKPOINTS)
_END: Any = object()

log = logging.getLogger(__name__)
notebook.register()


class Profiler:
    """Times the steps that you mark, traces a few, and stores a run as `profkit watch` does.

        with Profiler() as profiler:
            for inputs, labels in profiler.batches(loader):
                with profiler.phase("forward"):
                    loss = criterion(model(inputs), labels)
                with profiler.phase("backward"):
                    loss.backward()
                with profiler.phase("update"):
                    optimizer.step()
                    optimizer.zero_grad()
                profiler.step()
        print(profiler.summary())

    The options are those of `profkit watch`, but after `steps` your loop goes on, unmeasured.
    """

    def __init__(
        self,
        name: str | None = None,
        *,
        steps: int | None = None,
        total_steps: int | None = None,
        warmup: int | None = None,
        trace: bool = True,
        trace_steps: int | None = None,
        trace_after: int | None = None,
        with_stack: bool = False,
        tag: Mapping[str, str] | None = None,
        runs_dir: str | os.PathLike[str] | None = None,
        mlflow: bool = True,
        tracking_uri: str | None = None,
        experiment: str | None = None,
    ) -> None:
        self._plan, self._options, _ = read_watch_options({key: it for key, it in locals().items() if key != "self"})
        self._active: UserLoop | None = None
        self._problem = "The profiler has not ended yet."
        self.run: Run | None = None
        """The stored run, once the `with` block has ended. None if no step could be counted."""

    def __enter__(self) -> Self:
        if self._active:
            raise ProfkitError("This Profiler is running already.")
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        config = script_config(self._options.name or (os.path.basename(script) if script else "loop"))
        code = code_at(Path(script).absolute()) if script else None
        self._session = Session(config, self._plan, self._options, code, sys.argv[1:])
        allow_sampling(os.getpid())
        self._active = UserLoop(self._plan, self._session.trace_request, self._session.receive)
        self._active.observe(observer_of_imports())
        self._session.started_at = time.perf_counter()
        self._active.clock.skip()
        self._samples = 0.0
        self._batch: tuple[int | None, Loader] | None = None
        self.run = None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        loop, session, self._active = self._loop, self._session, None
        loop.finish()
        session.ended_at = time.perf_counter()
        if error is None or (isinstance(error, SystemExit) and not error.code):
            session.conclude("ok", None)
        elif isinstance(error, KeyboardInterrupt):
            session.conclude("interrupted", None)
        else:
            session.conclude("crashed", f"The loop raised {type(error).__name__}.")
        if not session.measurement.trials:
            never = "No training step was seen. Call step() after each update."
            self._problem = session.why_unmeasured() if loop.steps_seen else never
            session.discard()
            log.warning("%s", self._problem)
            return
        session.note_other_ranks()
        session.publish()
        self.run = session.run

    @property
    def _loop(self) -> UserLoop:
        if self._active is None:
            raise ProfkitError("The profiler is not running.", "Put the loop inside `with Profiler() as profiler:`.")
        return self._active

    def batches(self, loader: Iterable[Batch]) -> Iterator[Batch]:
        """The loader's batches. The wait for each is the `data` phase, and its samples are counted."""
        loop, size = self._loop, getattr(loader, "batch_size", None)
        counter = loaders.SampleCounter(size) if isinstance(size, int) else None
        if loop.clock.phase == VALIDATION:
            yield from loader
            return
        if (settings := loaders.settings_of(loader)).num_workers:
            loop.recorder.stop_tracing()  # A forked worker would go on profiling.
        previous = self._await_batch()
        try:
            loop.recorder.loader_memory.follow(iterator := iter(loader))
            while (batch := next(iterator, _END)) is not _END:
                loop.clock.mark(previous)
                self._batch = (counter.count(batch) if counter else None, settings)
                loop.inputs.calls.append(("batch", 0, (loaders.first_shape(batch),)))
                yield batch
                if self._active is not loop:
                    yield from iterator
                    return
                previous = self._await_batch()
        finally:
            if loop.clock.phase == DATA:
                loop.clock.mark(previous)
                loop.clock.pinned = None

    def _await_batch(self) -> str:
        """Begin the `data` phase, and return the phase to go back to."""
        clock, previous = self._loop.clock, self._loop.clock.phase
        self._count_batch()
        clock.pin()
        clock.mark(DATA)
        return previous

    def _count_batch(self) -> None:
        """Count the latest batch's samples, now that it is known not to be for validation."""
        loop = self._loop
        loop.clock.pinned = None
        if self._batch:
            loop.inputs.trained()
            (size, settings), self._batch = self._batch, None
            self._samples += size or math.nan
            loop.loader = settings if loop.loader == Loader() else loop.loader
            loop.batch_size = loop.batch_size or size

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """`data`, `forward`, `backward`, `communication`, `update` or `checkpoints`. `validation` is left out."""
        loop = self._loop
        if name not in _PHASES:
            name = values.pick(name, _PHASES, "phase")
        if name == CHECKPOINTS:
            with loop.clock.within(Call(loop.clock.phase, CHECKPOINTS, None)):
                yield
            return
        if loop.clock.phase == VALIDATION:
            yield
            return
        previous = loop.clock.phase
        if name == VALIDATION:
            self._batch = None
            loop.clock.leave_out_pinned()
            loop.validated()
        elif name not in (DATA, OTHER):
            self._count_batch()
        loop.clock.limit()
        loop.clock.mark(name)
        try:
            yield
        finally:
            if name == VALIDATION:
                loop.validated()
            loop.clock.mark(previous)

    def step(self, samples: int | None = None) -> None:
        """End a step. Give its `samples` where `batches` cannot count them."""
        loop = self._loop
        if samples is not None and (type(samples) is not int or samples < 1):
            samples = values.whole_number(samples, "`samples`", least=1)
        self._count_batch()
        phase = loop.clock.phase
        loop.end_step(self._samples if samples is None else samples)
        loop.batch_size, self._samples = loop.batch_size or samples, 0.0
        loop.between_steps()
        loop.clock.rename(phase)

    def summary(self, width: int = 80, *, verbose: bool = False) -> str:
        """The report that `profkit watch` prints, or why there is none."""
        if not self.run:
            return self._problem
        parts = runs.describe(self.run)
        return terminal.render(parts if verbose else terminal.one_screen(parts, width), width)


def keras_callback(name: str | None = None, **options: Any) -> Any:
    """A callback that profiles `fit`, with the options of `Profiler`. Afterwards its `profiler` has the run."""
    from profiler_kit.runtime.backends.keras3.fit import FitCallback, check_backend

    check_backend()
    profiler = Profiler(name, **options)

    def begin() -> UserLoop:
        atexit.register(callback.detach, KeyboardInterrupt())  # Keras tells no callback that `fit` has failed.
        return profiler.__enter__()._loop

    def end(error: BaseException | None) -> None:
        atexit.unregister(callback.detach)
        profiler.__exit__(None, error, None)

    callback = FitCallback(begin, end)
    callback.profiler = profiler
    return callback
