"""Mark the steps of Keras's `fit`."""

import copy
import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import keras
from keras.src.trainers.epoch_iterator import EpochIterator

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import DATA, OTHER, WHOLE_STEP
from profiler_kit.core.messages import Started
from profiler_kit.core.wall_time import Length
from profiler_kit.runtime.clock import VALIDATION
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.observer import Observer
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.faults import guarded, observe, observing
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import patch

_PRECISIONS = {
    "float32": "fp32", "float64": "fp64", "mixed_bfloat16": "bf16", "mixed_float16": "fp16",
    "bfloat16": "bf16-true", "float16": "fp16-true",
}  # fmt: skip


def check_backend() -> None:
    if (backend := keras.backend.backend()) not in ("tensorflow", "torch"):
        hint = "Use the tensorflow or torch backend, or mark the steps with profiler_kit.Profiler."
        raise ProfkitError(f"profkit cannot follow Keras's fit on {backend}.", hint)


class FitCallback(keras.callbacks.Callback):  # type: ignore[misc, unused-ignore]
    """Marks the steps of `fit`. It has no batch hooks, as those would make Keras wait for the device."""

    def __init__(self, begin: Callable[[], UserLoop], end: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._begin, self._end = begin, end
        self._undo: ExitStack | None = None

    @guarded
    def on_train_begin(self, logs: Any = None) -> None:
        self.detach()
        model, self._undo = self.model, ExitStack()
        self._loop = loop = self._begin()
        self._on_torch = keras.backend.backend() == "torch"
        self._samples = 0.0
        self._batches = 0
        self._validating = False
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._per_update = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        compiled = not model.run_eagerly and (model.jit_compile or not self._on_torch)
        own_step = not type(model).train_step.__module__.startswith("keras.")
        self._first_phase = WHOLE_STEP if compiled or own_step or model.steps_per_execution > 1 else "forward"

        if loop.steps_seen:
            loop.remark("The script trained more than once. The steps of all its loops are pooled.")
        if (count := model.steps_per_execution) > 1:
            unseen = "" if self._on_torch else ", and holds the wait for its batches"
            loop.remark(f"With steps_per_execution, each step here is {count} of the model's{unseen}.")
        loop.observer.close()
        loop.observe(KerasObserver(model, compiled=compiled))
        loop.clock.skip()
        self._replace(model, "train_function", self._train)
        if self._on_torch:
            self._replace(EpochIterator, "__next__", observing(self._fetch))
        if self._first_phase == "forward":
            # `train_step` scales the loss once forward is over, and applies the gradients once backward is.
            self._replace(model.optimizer, "scale_loss", self._entering("backward"))
            self._replace(model.optimizer, "apply", self._entering("update", then=OTHER))

    @guarded
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._undo and (batches := self.params.get("steps")):
            steps = math.ceil(batches / self.model.steps_per_execution) // self._per_update
            total = self._loop.steps_seen + steps * (self.params["epochs"] - epoch)
            # No callback sees the others, of which any may stop the training.
            self._loop.ledger.length = Length(steps=total, source="Keras's fit", at_most=True, epoch_steps=steps)

    @guarded
    def on_train_end(self, logs: Any = None) -> None:
        self.detach()

    @guarded
    def on_test_begin(self, logs: Any = None) -> None:
        if self._undo:
            self._loop.between_steps()
            self._validating = True
            self._loop.validated()
            self._loop.clock.mark(VALIDATION)

    @guarded
    def on_test_end(self, logs: Any = None) -> None:
        if self._undo:
            self._validating = False
            self._loop.validated()
            self._loop.clock.mark(OTHER)

    def detach(self, error: BaseException | None = None) -> None:
        if undo := self._undo:
            self._undo = None
            undo.close()
            self._end(error)

    def _replace(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        assert self._undo
        self._undo.callback(patch(owner, name, around))

    def _entering(self, phase: str, then: str | None = None) -> Callable[..., Any]:
        def marked(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._loop.clock.mark(phase)
            result = original(*args, **kwargs)
            if then:
                self._loop.clock.mark(then)
            return result

        return observing(marked)

    def _fetch(self, original: Any, iterator: Any) -> Any:
        if self._validating or self._loop.clock.phase != OTHER:
            return original(iterator)
        self._loop.between_steps()
        self._loop.clock.mark(DATA)
        try:
            return original(iterator)
        except StopIteration:
            raise
        except BaseException as error:
            self.detach(error)
            raise
        finally:
            self._loop.clock.mark(OTHER)

    def _train(self, original: Any, data: Any) -> Any:
        """On torch `data` is a list of batches. On TensorFlow it is an iterator, which the step reads itself."""
        if not isinstance(data, list) and self.model.steps_per_execution == 1:
            data = [observe(self._fetch, next, data)]
        return observe(self._time_step, original, data)

    def _time_step(self, original: Any, data: Any) -> Any:
        loop = self._loop
        loop.between_steps()
        for batch in data if isinstance(data, list) else [None]:
            size = next(iter(shape := first_shape(batch)), None)
            loop.inputs.calls.append(("batch", 0, (shape,)))
            self._samples += size or math.nan
            loop.batch_size = loop.batch_size or size
        loop.clock.mark(self._first_phase)
        try:
            logs = original(data)
        except BaseException as error:
            loop.clock.mark(OTHER)
            if not isinstance(error, StopIteration):
                self.detach(error)
            raise
        self._batches += 1
        if self._batches % self._per_update:
            loop.clock.mark(OTHER)
        else:
            loop.end_step(self._samples)
            self._samples = 0.0
        return logs


class KerasObserver(Observer):
    def __init__(self, model: Any, *, compiled: bool) -> None:
        self._model, self._compiled, self._on_torch = model, compiled, keras.backend.backend() == "torch"
        beneath: Any
        if self._on_torch:
            from profiler_kit.runtime.backends.pytorch.observer import TorchObserver as beneath
        else:
            from profiler_kit.runtime.backends.keras_tensorflow.observer import TensorFlowObserver as beneath
        self._beneath = beneath()
        for name in (
            "graphs",
            "close",
            "start_counting",
            "count_again",
            "discard_flop_count",
            "stop_counting",
            "add_counts",
            "kept",
        ):
            setattr(self, name, getattr(self._beneath, name))

    def trained_parameters(self) -> int | None:
        return sum(math.prod(weight.shape) for weight in self._model.trainable_weights) or None

    def describe(self, started: Started) -> Device:
        model, on_torch, policy = self._model, self._on_torch, self._model.dtype_policy.name
        if on_torch:
            self._beneath.note_weights([weight.value for weight in model.trainable_weights])
            self._beneath.state = lambda: [each.value for each in model.optimizer.variables]
        device: Device = self._beneath.describe(started)
        started.settings.framework = "keras-torch" if on_torch else "tensorflow"
        started.settings.precision = _PRECISIONS.get(policy, policy)
        started.settings.memory_format = keras.config.image_data_format()
        started.settings.compile = (
            "off" if not self._compiled else "xla" if model.jit_compile and not on_torch else "on"
        )
        started.facts.optimizer = type(getattr(model.optimizer, "inner_optimizer", model.optimizer)).__name__
        started.versions["keras"] = keras.__version__
        if on_torch:
            started.versions["keras-torch"] = f"{keras.__version__} on {started.versions['torch']}"
        started.parameters = self.trained_parameters()
        return device


def with_callback(
    callback: FitCallback, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for `fit`, with one more callback. A list that the user passed is left as it is."""
    given = inspect.signature(keras.Model.fit).bind(model, *args, **kwargs)
    theirs = given.arguments.get("callbacks")
    if isinstance(theirs, keras.callbacks.CallbackList):
        callback.set_model(model)
        given.arguments["callbacks"] = copy.copy(theirs)
        given.arguments["callbacks"].callbacks = [*theirs.callbacks, callback]
    else:
        given.arguments["callbacks"] = [*keras.tree.flatten(theirs or []), callback]
    return given.args, given.kwargs
