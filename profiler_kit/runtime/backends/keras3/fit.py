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
from profiler_kit.core.messages import Began
from profiler_kit.core.result import DATA, OTHER, WHOLE_STEP
from profiler_kit.runtime.clock import VALIDATION
from profiler_kit.runtime.drivers.runtime import Runtime
from profiler_kit.runtime.loaders import first_shape
from profiler_kit.runtime.patching import wrapped
from profiler_kit.runtime.recorder import Recorder

_PRECISIONS = {
    "float32": "fp32", "float64": "fp64", "mixed_bfloat16": "bf16", "mixed_float16": "fp16",
    "bfloat16": "bf16-true", "float16": "fp16-true",
}  # fmt: skip


def check_backend() -> None:
    if (backend := keras.backend.backend()) not in ("tensorflow", "torch"):
        hint = "Use the tensorflow or torch backend, or mark the steps with profiler_kit.Profiler."
        raise ProfkitError(f"profkit cannot follow Keras's fit on {backend}.", hint)


class FitCallback(keras.callbacks.Callback):  # type: ignore[misc, unused-ignore]
    """It has no hooks for batches, as those would make Keras wait for the device after each."""

    def __init__(self, begin: Callable[[], Recorder], end: Callable[[BaseException | None], None]) -> None:
        super().__init__()
        self._begin, self._end = begin, end
        self._undo: ExitStack | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        self.detach()
        model, self._undo = self.model, ExitStack()
        self._recorder = recorder = self._begin()
        self._on_torch = keras.backend.backend() == "torch"
        self._samples = 0.0
        self._batches = 0
        self._validating = False
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        self._per_update = getattr(optimizer, "gradient_accumulation_steps", None) or 1
        compiled = not model.run_eagerly and (model.jit_compile or not self._on_torch)
        own_step = not type(model).train_step.__module__.startswith("keras.")
        self._first_phase = WHOLE_STEP if compiled or own_step or model.steps_per_execution > 1 else "forward"

        if recorder.steps_seen:
            recorder.remark("The script trained more than once. The steps of all its loops are pooled.")
        if (count := model.steps_per_execution) > 1:
            unseen = "" if self._on_torch else ", and holds the wait for its batches"
            recorder.remark(f"With steps_per_execution, each step here is {count} of the model's{unseen}.")
        recorder.runtime.close()
        recorder.use(_runtime_for(model, compiled=compiled))
        recorder.marks.cut()
        self._replace(model, "train_function", self._train)
        if self._on_torch:
            self._replace(EpochIterator, "__next__", self._fetch)
        if self._first_phase == "forward":
            # `train_step` scales the loss once forward is over, and applies the gradients once backward is.
            self._replace(model.optimizer, "scale_loss", self._entering("backward"))
            self._replace(model.optimizer, "apply", self._entering("update", then=OTHER))

    def on_train_end(self, logs: Any = None) -> None:
        self.detach()

    def on_test_begin(self, logs: Any = None) -> None:
        if self._undo:
            self._recorder.attend()
            self._validating = True
            self._recorder.validated()
            self._recorder.enter(VALIDATION)

    def on_test_end(self, logs: Any = None) -> None:
        if self._undo:
            self._validating = False
            self._recorder.validated()
            self._recorder.enter(OTHER)

    def detach(self, error: BaseException | None = None) -> None:
        if undo := self._undo:
            self._undo = None
            undo.close()
            self._end(error)

    def _replace(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Past Keras's own `__setattr__`, which tracks what it is given."""
        assert self._undo
        kind, own = type if isinstance(owner, type) else object, vars(owner).get(name)
        ours = wrapped(getattr(owner, name), around)
        kind.__setattr__(owner, name, ours)

        def restore() -> None:
            if vars(owner).get(name) is ours:  # A callback may have compiled the model again.
                kind.__delattr__(owner, name) if own is None else kind.__setattr__(owner, name, own)

        self._undo.callback(restore)

    def _entering(self, phase: str, then: str | None = None) -> Callable[..., Any]:
        def marked(original: Any, *args: Any, **kwargs: Any) -> Any:
            self._recorder.enter(phase)
            result = original(*args, **kwargs)
            if then:
                self._recorder.enter(then)
            return result

        return marked

    def _fetch(self, original: Any, iterator: Any) -> Any:
        if self._validating or self._recorder.marks.phase != OTHER:
            return original(iterator)
        self._recorder.attend()
        self._recorder.enter(DATA)
        try:
            return original(iterator)
        except StopIteration:
            raise
        except BaseException as error:
            self.detach(error)
            raise
        finally:
            self._recorder.enter(OTHER)

    def _train(self, original: Any, data: Any) -> Any:
        """On torch `data` is a list of batches. On TensorFlow it is an iterator, which the step reads itself."""
        recorder = self._recorder
        if not isinstance(data, list) and self.model.steps_per_execution == 1:
            data = [self._fetch(next, data)]
        recorder.attend()
        for batch in data if isinstance(data, list) else [None]:
            size = next(iter(first_shape(batch)), None)
            self._samples += size or math.nan
            recorder.batch_size = recorder.batch_size or size
        recorder.enter(self._first_phase)
        try:
            logs = original(data)
        except BaseException as error:
            recorder.enter(OTHER)
            if not isinstance(error, StopIteration):
                self.detach(error)
            raise
        self._batches += 1
        if self._batches % self._per_update:
            recorder.enter(OTHER)
        else:
            recorder.end_step(self._samples)
            self._samples = 0.0
        return logs


def _runtime_for(model: Any, *, compiled: bool) -> Runtime:
    base: Any
    if on_torch := keras.backend.backend() == "torch":
        from profiler_kit.runtime.backends.pytorch.observer import TorchRuntime as base
    else:
        from profiler_kit.runtime.backends.keras_tensorflow.observer import TensorFlowRuntime as base

    class KerasRuntime(base):  # type: ignore[misc, unused-ignore]
        def describe(self, began: Began) -> None:
            if on_torch:
                self.note_weights([weight.value for weight in model.trainable_weights])
            super().describe(began)
            policy = model.dtype_policy.name
            began.settings |= {
                "framework": "keras-torch" if on_torch else "tensorflow",
                "precision": _PRECISIONS.get(policy, policy),
                "memory_format": keras.config.image_data_format(),
                "compile": "off" if not compiled else "xla" if model.jit_compile and not on_torch else "on",
            }
            began.applied["optimizer"] = type(getattr(model.optimizer, "inner_optimizer", model.optimizer)).__name__
            began.environment["keras"] = keras.__version__
            if on_torch:
                began.environment["keras-torch"] = f"{keras.__version__} on {began.environment['torch']}"
            began.parameters = sum(math.prod(weight.shape) for weight in model.trainable_weights) or None

    runtime: Runtime = KerasRuntime()
    return runtime


def with_callback(
    callback: FitCallback, fit: Any, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for `fit`, with one more callback. A list that the user passed is left as it is."""
    given = inspect.signature(fit).bind(model, *args, **kwargs)
    theirs = given.arguments.get("callbacks")
    if isinstance(theirs, keras.callbacks.CallbackList):
        callback.set_model(model)
        given.arguments["callbacks"] = copy.copy(theirs)
        given.arguments["callbacks"].callbacks = [*theirs.callbacks, callback]
    else:
        given.arguments["callbacks"] = [*keras.tree.flatten(theirs or []), callback]
    return given.args, given.kwargs
