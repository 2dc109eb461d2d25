"""Find the models that a script calls, and put ourselves around each call.

A model is an outermost module that has parameters. Our wrapper sits in the module's own attributes. It is left out of
a pickle or a copy, so a checkpoint and an EMA copy are what they would be without us.
"""

import sys
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import get_ident
from types import FrameType
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from profiler_kit.runtime import functions
from profiler_kit.runtime.clock import Part
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.patching import hide_our_frames, patch

Function = Callable[..., Any]

CALL = "_compiled_call_impl"
"""What `Module.__call__` calls if it is set. `Module.compile` uses it too."""

_SEQUENCE_LAYERS = (nn.RNNBase, nn.MultiheadAttention)


class Listener(Protocol):
    """What must not run inside a model or compiled code."""

    def pause(self) -> None: ...
    def resume(self) -> None: ...


class Model:
    def __init__(self, module: nn.Module, name: str, caller: FrameType | None) -> None:
        self.module, self.name, self.forward = weakref.ref(module), name, Part("forward", name)
        self.called_at = caller and (caller.f_code.co_filename, caller.f_lineno)
        stack = list(functions.frames())
        self.libraries = {
            str(x.f_globals.get("__name__")).partition(".")[0] for x in stack if "trainer" in x.f_code.co_filename
        }
        """The packages whose trainer made its first call."""

        self.user_files = [x.f_code.co_filename for x in stack[::-1] if functions.is_users(x.f_code.co_filename)]

        inner = getattr(module, "module", module)
        self.is_compiled = vars(module).get(CALL) is not None or any(hasattr(x, "_orig_mod") for x in (module, inner))
        self.around: Function | None = None
        """Gets the plain call and its arguments."""

        layers = list(module.modules())
        self.sequence_layer = next((weakref.ref(each) for each in layers if isinstance(each, _SEQUENCE_LAYERS)), None)
        self._embeds = any(isinstance(each, nn.Embedding) for each in layers)
        self.batch_axis: int | None = None if self.sequence_layer else 0
        """None until a recurrent or attention layer has shown it: time-major inputs have their samples second."""

    def measure(self, args: Any, kwargs: dict[str, Any]) -> tuple[int | None, int]:
        """The samples and tokens in a call's inputs."""
        first = args[0] if args and type(args[0]) is Tensor else first_input(args, kwargs)
        if isinstance(first, PackedSequence):
            return int(first.batch_sizes[0]), 0
        if isinstance(first, list):
            return len(first), 0
        if first is None or self.batch_axis is None or first.is_nested or first.dim() <= self.batch_axis:
            return None, 0
        is_text = self._embeds and first.dim() == 2 and not first.is_floating_point()
        return first.shape[self.batch_axis], first.numel() if is_text else 0


def first_input(args: Any, kwargs: dict[str, Any]) -> Any:
    """A tensor, a packed sequence, a detector's list of images, or None."""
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


class _Call:
    def __init__(self, models: "Models", model: Model, attribute: str, own: Function | None, method: Function) -> None:
        """`own` is what the module itself had under this attribute."""
        self._models, self.model, self._attribute, self._own, self._method = models, model, attribute, own, method
        self._module = model.module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if torch.compiler.is_compiling():
            return self._own(*args, **kwargs) if self._own else self._method(module, *args, **kwargs)
        models, model, thread = self._models, self.model, get_ident()
        plain = self._own or self._method.__get__(module)
        if thread in models.running or torch.jit.is_tracing():
            return plain(*args, **kwargs)
        # Backward may call it again, to recompute. That is no phase, and must run with the same settings.
        if watched := thread == models.steps.thread:
            models.before(model, module, args, kwargs)
            models.pause()
        models.running.add(thread)
        try:
            call = partial(model.around, plain) if model.around else plain
            return models.inspect(model, call, args, kwargs) if watched and models.inspect else call(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            models.running.discard(thread)
            if watched:
                models.after(model)
                models.resume()

    @property
    def __wrapped__(self) -> Any:
        return self._own or self._method.__get__(self._module())

    def __getattr__(self, name: str) -> Any:
        """Exporters read `forward` as the method that it was."""
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return (type(None), ()) if self._attribute == CALL else (getattr, (self._module(), self._attribute))


class _FirstCall:
    """Stands for `Module._compiled_call_impl` while we look for models. A hook would come one call too late."""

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
        self.inspect: Function | None = None
        self.listeners: list[Listener] = []
        self.found_late = self.looking_late = False
        self._first_call, self._pauses = _FirstCall(self._meet), 0
        self.look_for_more(True)
        patch(torch.jit._recursive, "create_script_module", self._without_wrappers)

    def _without_wrappers(self, original: Function, *args: Any, **kwargs: Any) -> Any:
        """TorchScript reads all of a module's attributes, and would refuse ours."""
        attributes = [vars(module) for model in self.known.values() if (module := model.module()) is not None]
        ours = [(own, name, call) for own in attributes for name, call in own.items() if isinstance(call, _Call)]
        for own, name, call in ours:
            own.update({name: call._own}) if call._own else own.pop(name)
        try:
            return original(*args, **kwargs)
        finally:
            for own, name, call in ours:
                own[name] = call

    def look_for_more(self, looking: bool) -> None:
        self._looking, self.looking_late = looking, False
        setattr(nn.Module, CALL, self._first_call if looking and not self._pauses else None)

    def listen(self, listener: Listener) -> None:
        self.listeners.append(listener)
        if not self._pauses:
            listener.resume()

    def pause(self) -> None:
        self._pauses += 1
        if self._pauses == 1:
            if self._looking:
                setattr(nn.Module, CALL, None)
            for listener in self.listeners:
                listener.pause()

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            if self._looking:
                setattr(nn.Module, CALL, self._first_call)
            for listener in self.listeners:
                listener.resume()

    def meet_late(self, module: nn.Module) -> None:
        """A model that first runs after the first steps, as in a second fold. It is ours from its next call on."""
        if not self._looking and self._meet(module):
            self.look_for_more(True)
            self.looking_late = True

    def meet_compiled(self, module: nn.Module) -> bool:
        """Whether its call will come through our wrapper."""
        if hasattr(module, "_orig_mod"):
            self._meet(module)
        return isinstance(vars(module).get(CALL), _Call)

    def _meet(self, module: nn.Module) -> bool:
        if get_ident() != self.steps.thread or isinstance(vars(module).get(CALL), _Call) or not _is_model(module):
            return False
        outer = [(it, frame) for frame in functions.frames() if (it := _running_forward(frame)) not in (None, module)]
        if not outer:
            return id(module) not in self.known and self._adopt(module, CALL)
        # It is a layer of a model that was called as `model.forward(x)`, or whose call is already under way.
        module, frame = outer[-1]
        by_name = not (frame.f_back and frame.f_back.f_globals is vars(nn.modules.module))
        if by_name and not isinstance(vars(module).get("forward"), _Call):
            self.found_late = True
            return self._adopt(module, "forward", frame.f_back)
        return False

    def _adopt(self, module: nn.Module, attribute: str, frame: FrameType | None = None) -> bool:
        model = self.known.get(id(module))
        if model is None:
            caller = next((x for x in functions.frames(frame) if functions.is_users(x.f_code.co_filename)), None)
            name, taken = _name_of(module, caller), {each.name for each in self.known.values()}
            name = f"{name} #{len(taken) + 1}" if name in taken else name
            model = self.known[id(module)] = Model(module, name, caller)
            for listener in self.on_new:
                listener(model, module)
        if isinstance(module, nn.DataParallel):  # Its replicas would share the wrapper of the module that it copies.
            for layer in module.module.modules():
                if isinstance(vars(layer).get(CALL), _Call):
                    vars(layer)[CALL] = vars(layer)[CALL]._own
        method = getattr(type(module), "_call_impl" if attribute == CALL else attribute)
        vars(module)[attribute] = _Call(self, model, attribute, vars(module).get(attribute), method)
        return True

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


def _name_of(module: nn.Module, caller: FrameType | None) -> str:
    """What the calling code names it, or else its class."""
    names = dict(caller.f_locals) if caller else {}
    with suppress(TypeError):
        owner = vars(names.get("self"))
        names |= {f"self.{name}": value for name, value in (owner | owner.get("_modules", {})).items()}
    names = (dict(caller.f_globals) if caller else {}) | names
    found = (name for name, value in reversed(names.items()) if value is module and name != "self")
    return next(found, type(getattr(module, "_orig_mod", module)).__name__)
