"""Find state that fetching changes and that the user's code reads elsewhere. Workers change only their own copies.

The read may come long after the steps that are compared, so it is looked for in the source.
"""

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from torch import Tensor

from profiler_kit.runtime import functions, reachable
from profiler_kit.runtime.backends.pytorch.sampling import checksums, state, users_code
from profiler_kit.runtime.backends.pytorch.sampling.users_code import Scope, name_of, scope_of
from profiler_kit.runtime.source_file import LOOPS, SourceFile, called

_ONLY_SHOW = ("print", "debug", "info", "warning", "set_postfix", "set_description")
_HOUSEKEEPING = ("__init__", "__post_init__", "__del__", "__repr__", "__getstate__", "__setstate__", "close")


class DatasetState:
    """Of one loader that fetches in the training's own process."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._namespaces: dict[str, dict[str, Any]] = {}
        """Of each global that a fetch names."""

        self._fetching: set[CodeType] = set()
        self._changed: set[str] = set()

    def _roots(self) -> dict[str, Any]:
        named = {name: namespace.get(name) for name, namespace in self._namespaces.items()}
        return named | {"dataset": self._loader.dataset, "collate_fn": self._loader.collate_fn}

    @contextmanager
    def fetching(self) -> Iterator[None]:
        """Note the user's functions that a fetch runs, the globals that they name, and what has changed."""

        def note(frame: FrameType, event: str, _: Any) -> None:
            code = frame.f_code
            if event == "call" and code not in self._fetching and functions.is_users(code.co_filename):
                self._fetching.add(code)
                self._namespaces |= {name: frame.f_globals for name in code.co_names if name in frame.f_globals}

        before, previous = checksums.of_variables(self._roots()), sys.getprofile()
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(previous if callable(previous) else None)  # cProfile's cannot be put back.
        after = checksums.of_variables(self._roots())
        # What was None or absent is loaded on first use, which each worker does for itself.
        self._changed |= {name for name, now in after.items() if before.get(name) not in (None, now)}

    def read_elsewhere(self) -> str | None:
        """Such as `dataset.counts, which train.py:14 reads`."""
        if not self._changed:
            return None
        objects = dict(reachable.walk(self._roots().items(), checksums.is_opaque))
        classes = {base.__name__ for each in objects.values() for base in type(each).__mro__}
        variables, sources = list(state.script_variables()), users_code.sources()
        for path in sorted({re.sub(r"(\[[^\[\]]*\])+$", "", each) for each in self._changed}):
            owner, _, name = path.rpartition(".")
            value = objects.get(path)
            is_shared = not isinstance(value, int | float | str | bytes | None)
            aliases = {key for key, each in variables if is_shared and each is value} | (set() if owner else {name})
            owners = {key for key, each in variables if each is objects.get(owner)} | {"self", owner.split(".")[-1]}
            for source in sources:
                for node in source.nodes:
                    if isinstance(node, ast.Attribute) and node.attr == name:
                        # `.data` or `.values` is most often a tensor's.
                        is_it = name_of(node.value) in owners or not hasattr(Tensor, name)
                        is_it &= name_of(node.value) != "self" or _class_of(source, node) in classes
                    elif isinstance(node, ast.Name) and node.id in aliases:
                        # Outside any loop and function, it is being handed to the dataset.
                        is_it = any(isinstance(each, (*LOOPS, ast.FunctionDef)) for each in source.around(node))
                    else:
                        continue
                    if is_it and _is_read(source, node) and self._is_outside(source, node, sources, set()):
                        return f"{path}, which {source.where(node)} reads"
        return None

    def _is_outside(self, source: SourceFile, node: ast.AST, sources: list[SourceFile], seen: set[Scope]) -> bool:
        """Whether anything but a fetch, or the dataset's making, may run a node."""
        if (scope := scope_of(source, node)) is None:
            return True
        name = getattr(scope, "name", "<lambda>")
        first = min(each.lineno for each in (scope, *getattr(scope, "decorator_list", ())))
        ran = {(os.path.abspath(each.co_filename), each.co_firstlineno) for each in self._fetching}
        if scope in seen or name in _HOUSEKEEPING or (source.path, first) in ran:
            return False
        seen.add(scope)
        callers = [(each, call) for each in sources for call in each.calls if called(call) == name]
        return not callers or any(self._is_outside(*each, sources, seen) for each in callers)


def _class_of(source: SourceFile, node: ast.AST) -> str | None:
    return next((each.name for each in source.around(node) if isinstance(each, ast.ClassDef)), None)


def _is_read(source: SourceFile, node: ast.Attribute | ast.Name) -> bool:
    """For more than to be shown or cleared."""
    parent = source.parents[node]
    if not isinstance(node.ctx, ast.Load) or getattr(parent, "func", None) is node or name_of(parent) == "clear":
        return False
    return not any(isinstance(each, ast.Call) and called(each) in _ONLY_SHOW for each in source.around(node))
