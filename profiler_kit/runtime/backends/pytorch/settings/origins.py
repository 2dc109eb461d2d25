"""Where in the user's code a script makes its modules, optimizers and loaders."""

import ast
import inspect
import weakref
from contextlib import ExitStack
from types import FrameType
from typing import Any, NamedTuple

from torch import nn
from torch.utils.data import DataLoader

from profiler_kit.core.facts import Place
from profiler_kit.runtime import functions, places
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.faults import observing
from profiler_kit.runtime.source_file import called


class Made(NamedTuple):
    """An optimizer or a loader."""

    place: Place
    """The user's call, which may be of a library's function that makes it."""

    kind: type
    is_direct: bool
    workers: int = 0
    dataset: int | None = None
    """Its id."""

    optimizer: "weakref.ref[Any] | None" = None

    def takes(self, call: ast.Call, name: str) -> bool:
        """Whether the user's call is of the class itself, and that has such an argument."""
        is_own = self.is_direct or called(call) == self.kind.__name__  # Lightning wraps DataLoader's `__init__`.
        given = inspect.signature(self.kind).parameters if is_own else {}
        return name in given or any(each.kind is each.VAR_KEYWORD for each in given.values())


class Origins:
    """They are noted until `stack` closes."""

    def __init__(self, stack: ExitStack) -> None:
        self.modules: dict[int, list[places.Call]] = {}
        """By its id, the user's calls that were under way as a module was made, from the inside out."""

        self.optimizers: dict[Made, None] = {}
        self.loaders: dict[Made, None] = {}
        self.by_hugging_face: set[str] = set()
        """The classes of the optimizers and loaders that Hugging Face's trainer made from its own options."""

        for kind in ("nn.Module", "optim.Optimizer", "utils.data.DataLoader"):
            stack.callback(patches.patch(f"torch.{kind}.__init__", observing(self._note)))

    def _note(self, original: Any, made: Any, *args: Any, **kwargs: Any) -> None:
        stack = [
            each for each in functions.frames() if not (functions.is_ours(each.f_code) or _initialises(each, made))
        ]
        users = [each for each in stack if functions.is_users(each.f_code.co_filename)]
        original(made, *args, **kwargs)
        if isinstance(made, nn.Module):
            self.modules[id(made)] = [places.Call.of(each, stack[0]) for each in users[:4]]
        elif _is_by_hugging_face(made, stack[0]):
            self.by_hugging_face.add(type(made).__name__)
        elif users:
            found = (places.Call.of(users[0], stack[0]).place, type(made), users[0] is stack[0])
            if isinstance(made, DataLoader):
                self.loaders[Made(*found, workers=made.num_workers, dataset=id(made.dataset))] = None
            else:
                self.optimizers[Made(*found, optimizer=weakref.ref(made))] = None


def _initialises(frame: FrameType, made: object) -> bool:
    code = frame.f_code
    return code.co_name == "__init__" and bool(code.co_argcount) and frame.f_locals.get(code.co_varnames[0]) is made


def _is_by_hugging_face(made: object, maker: FrameType) -> bool:
    if maker.f_globals.get("__name__") != "transformers.trainer":
        return False
    return isinstance(made, DataLoader) or not getattr(maker.f_locals.get("self"), "optimizer_cls_and_kwargs", None)
