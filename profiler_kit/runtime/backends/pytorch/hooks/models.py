"""Find the models that a script calls, and wrap each call.

A model is an outermost module that has parameters. The wrapper is left out of a pickle or a copy of the module,
so a checkpoint and an EMA copy are what they would be without it.
"""

import functools
import itertools
import linecache
import re
import sys
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from profiler_kit.core.facts import Place
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.clock import Part
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.patching import hide_our_frames, undo_on_failure

CALL = "_compiled_call_impl"
"""What `Module.__call__` calls if it is set. `Module.compile` uses it too."""

_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


class Listener(Protocol):
    """Instrumentation that is paused inside a model or compiled code."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Model:
    def __init__(self, module: nn.Module, name: str) -> None:
        self.module, self.name, self.forward = weakref.ref(module), name, Part("forward", name)
        self.called_at: dict[Place, bool] = {}
        """The user's calls that ran it in the first steps, and whether each is of the model itself."""

        stack = list(functions.frames())
        self.libraries = {
            str(x.f_globals.get("__name__")).partition(".")[0] for x in stack if "trainer" in x.f_code.co_filename
        }
        """The packages whose trainer made its first call."""

        inner = getattr(module, "module", module)
        self.is_compiled = vars(module).get(CALL) is not None or any(hasattr(x, "_orig_mod") for x in (module, inner))
        self.is_called_by_name = False
        self.around: Function | None = None
        """Gets the plain call and its arguments."""

        layers = list(module.modules())
        self.sequence_layer = next((weakref.ref(each) for each in layers if isinstance(each, _SEQUENCE_LAYERS)), None)
        embeddings = [each for each in layers if isinstance(each, nn.Embedding)]
        self._embeds, self.padding_id = bool(embeddings), embeddings[0].padding_idx if embeddings else None
        self.batch_axis: int | None = None if self.sequence_layer else 0
        """None until a recurrent or attention layer has shown it: time-major inputs have their samples second."""

    def measure(self, first: Any, shape: Any = None) -> tuple[int | None, int]:
        """The samples and tokens in a call's first input. `shape` is a plain tensor's, if it has been read."""
        if shape is None:
            if isinstance(first, PackedSequence):
                return int(first.batch_sizes[0]), 0
            if isinstance(first, list):
                return len(first), 0
            shape = () if first is None or first.is_nested else first.shape
        if self.batch_axis is None or len(shape) <= self.batch_axis:
            return None, 0
        is_text = self._embeds and len(shape) == 2 and not first.is_floating_point()
        return shape[self.batch_axis], shape[0] * shape[1] if is_text else 0


def first_input(args: Any, kwargs: dict[str, Any]) -> Any:
    """A call's first tensor, packed sequence or detector's list of images, or None."""
    for value in (kwargs.get("input_ids"), *args, *kwargs.values()):
        if isinstance(value, Tensor | PackedSequence):
            return value
        if isinstance(value, list) and value and all(isinstance(x, Tensor) and x.dim() == 3 for x in value):
            return value
        inner = first_input((), value) if isinstance(value, dict) else None
        inner = first_input(value, {}) if isinstance(value, tuple | list) else inner
        if inner is not None:
            return inner
    return None


class _CallWrapper:
    def __init__(self, models: "Models", model: Model, own: Function | None, method: Function) -> None:
        """`own` is what `Module.compile` had put in the wrapper's place."""
        self._models, self.model, self.own, self._method = models, model, own, method
        self._module = model.module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.own(*args, **kwargs) if self.own else self._method(self._module(), *args, **kwargs)
        # A replica or a clone made from the module's `__dict__` has this wrapper too, and must run its own weights.
        module = sys._getframe(1).f_locals.get("self")
        if not isinstance(module, nn.Module):
            module = self._module()
        elif module is not self._module():
            vars(module)[CALL] = self.own
            return (self.own or module._call_impl)(*args, **kwargs)
        return self.run(module, args, kwargs)

    def run(self, module: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        models, model, thread = self._models, self.model, get_ident()
        plain = self.own or self._method.__get__(module)
        if thread in models.running or torch._C._is_tracing():
            return plain(*args, **kwargs)
        # Backward may call it again, to recompute. That is no phase, and must run with the same settings.
        if watched := thread == models.steps.thread:
            try:
                models.before(model, module, args, kwargs)
            except Exception as error:
                faults.report(error)
            models.pause()
        models.running.add(thread)
        try:
            call = partial(model.around, plain) if model.around else plain
            if watched and (inspect := models.inspect):
                return faults.observe(
                    lambda run, /, *args, **kwargs: inspect(model, run, args, kwargs), call, *args, **kwargs
                )
            return call(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            models.running.discard(thread)
            if watched:
                try:
                    models.after(model)
                except Exception as error:
                    faults.report(error)
                models.resume()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def _by_name(method: Function, calls: dict[int, _CallWrapper]) -> Function:
    """A class's `forward`, for those of its instances that the script calls by that name."""

    @functools.wraps(method)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or id(self) not in calls:
            return method(self, *args, **kwargs)
        return calls[id(self)].run(self, args, kwargs)

    return forward


class _FirstCall:
    """A descriptor at `Module._compiled_call_impl` that finds new models. A hook would come one call too late."""

    def __init__(self, meet: Callable[[nn.Module], object]) -> None:
        self._meet = meet

    def __get__(self, module: nn.Module | None, kind: type) -> Any:
        if module is None:
            return None
        if not torch.compiler.is_compiling() and sys._getframe(1).f_code.co_name == "_wrapped_call_impl":
            self._meet(module)
        return vars(module).get(CALL)

    def __set__(self, module: nn.Module, call: Any) -> None:
        vars(module)[CALL] = call


class Models:
    def __init__(self, steps: StepFinder, before: Function, after: Callable[[Model], None]) -> None:
        self.steps, self.before, self.after = steps, before, after
        self.known: weakref.WeakValueDictionary[int, Model] = weakref.WeakValueDictionary()
        self.running: set[int] = set()
        """The threads that are inside a model."""

        self.on_new: list[Callable[[Model, nn.Module], None]] = []
        self.on_missed: Callable[[nn.Module], None] = lambda module: None
        """For a model that a fault has kept us from wrapping."""

        self.inspect: Function | None = None
        self.listeners: list[Listener] = []
        self._named_calls: dict[type, tuple[Function, dict[int, _CallWrapper]]] = {}
        self.found_late = self.looking_late = self.has_had_several = False
        self._first_call, self._pauses = _FirstCall(self._meet), 0
        self.look_for_more(True)
        undo_on_failure(partial(self.look_for_more, False))
        patches.patch("torch.jit._recursive.create_script_module", self._without_wrappers)

    def _without_wrappers(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """Take the wrappers off while TorchScript compiles a module, since it refuses unknown attributes."""
        attributes = [vars(module) for model in self.known.values() if (module := model.module()) is not None]
        with ExitStack() as stack:
            for own in (each for each in attributes if isinstance(each.get(CALL), _CallWrapper)):
                stack.callback(own.__setitem__, CALL, call := own.pop(CALL))
                own.update({CALL: call.own} if call.own else {})
            for kind, (method, _) in self._named_calls.items():
                stack.callback(setattr, kind, "forward", vars(kind)["forward"])
                setattr(kind, "forward", method)  # noqa: B010
            return original(*args, **kwargs)

    def look_for_more(self, looking: bool) -> None:
        self._looking, self.looking_late = looking, False
        patches.set_default_call(self._first_call if looking and not self._pauses else None)

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)
        if not self._pauses:
            listener.resume()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            if self._looking:
                patches.set_default_call(None)
            for listener in self.listeners:
                try:
                    listener.pause()
                except Exception as error:
                    faults.report(error)

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            if self._looking:
                patches.set_default_call(self._first_call)
            for listener in self.listeners:
                try:
                    listener.resume()
                except Exception as error:
                    faults.report(error)

    def meet_late(self, module: nn.Module) -> None:
        """Wrap a model that first runs after the first steps, as in a second fold, from its next call on."""
        if not self._looking and self._meet(module):
            self.look_for_more(True)
            self.looking_late = True

    def meet_compiled(self, module: nn.Module) -> bool:
        """Wrap a compiled module, and give whether its call goes through the wrapper."""
        if hasattr(module, "_orig_mod"):
            self._meet(module)
        return isinstance(vars(module).get(CALL), _CallWrapper)

    def _meet(self, module: nn.Module) -> bool:
        try:
            return self._wrap_if_new(module)
        except Exception as error:
            faults.report(error)
            self.on_missed(module)
            return False

    def _wrap_if_new(self, module: nn.Module) -> bool:
        if (
            get_ident() != self.steps.thread
            or isinstance(vars(module).get(CALL), _CallWrapper)
            or not _is_model(module)
        ):
            return False
        outer = [(it, frame) for frame in functions.frames() if (it := _running_forward(frame)) not in (None, module)]
        if not outer:
            return id(module) not in self.known and self._adopt(module, None)
        # It is a layer of a model that was called as `model.forward(x)`, or whose call is already under way.
        module, frame = outer[-1]
        by_name = not (frame.f_back and frame.f_back.f_globals is vars(nn.modules.module))
        if by_name and id(module) not in self._named_calls.get(type(module), (None, {}))[1]:
            self.found_late = True
            return self._adopt(module, frame.f_back)
        return False

    def _adopt(self, module: nn.Module, frame: FrameType | None) -> bool:
        """Wrap the module's calls. `frame` is the one that called its `forward` by name, if one did."""
        model = self.known.get(id(module))
        if model is None:
            name, taken = _name_of(module, frame), {each.name for each in self.known.values()}
            name = f"{name} #{len(taken) + 1}" if name in taken else name
            model = self.known[id(module)] = Model(module, name)
            self.has_had_several |= bool(taken)
            for listener in self.on_new:
                listener(model, module)
        if frame is None:
            vars(module)[CALL] = _CallWrapper(self, model, vars(module).get(CALL), type(module)._call_impl)
            return True
        if (kind := type(module)) not in self._named_calls:
            self._named_calls[kind] = kind.forward, {}
            kind.forward = _by_name(*self._named_calls[kind])
        method, calls = self._named_calls[kind]
        calls[id(module)], model.is_called_by_name = _CallWrapper(self, model, None, method), True
        weakref.finalize(module, calls.pop, id(module), None)
        return True

    def weights(self, models: list[Model] | None = None) -> list[Tensor]:
        """The parameters of these models or of all, each once."""
        modules = [model.module() for model in models or list(self.known.values())]
        return list(
            {id(each): each for module in modules if module is not None for each in module.parameters()}.values()
        )

    def holding(self, parameters: set[int]) -> list[str]:
        """The names of the models that have any of these."""
        modules = [(model.name, model.module()) for model in self.known.values()]
        return [name for name, it in modules if it is not None and not parameters.isdisjoint(map(id, it.parameters()))]


def _is_model(module: nn.Module) -> bool:
    is_keras = isinstance(module, getattr(sys.modules.get("keras"), "Layer", ()))
    return not is_keras and next(module.parameters(), None) is not None


def _running_forward(frame: FrameType) -> Any:
    code = frame.f_code
    if code.co_name != "forward" or not code.co_argcount:
        return None
    owner = frame.f_locals.get(code.co_varnames[0])
    return owner if isinstance(owner, nn.Module) and _is_model(owner) else None


def _name_of(module: nn.Module, start: FrameType | None) -> str:
    """What the user's line calls it, or else its class. Reading that frame's locals would keep them all alive."""
    stack = (x for x in functions.frames(start) if not functions.is_ours(x.f_code))
    caller = next(x for x in stack if x.f_code.co_name not in ("_wrapped_call_impl", "_call_impl", "inner"))
    if functions.is_users(file := caller.f_code.co_filename):
        line, _, column, _ = next(itertools.islice(caller.f_code.co_positions(), caller.f_lasti // 2, None))
        text = linecache.getline(file, line or 0).encode()[column:].decode(errors="replace")
        if (called := re.match(r"([\w.]+?)(\.forward)?\(", text)) and called[1] != "self":
            return called[1]
    return type(getattr(module, "_orig_mod", module)).__name__
