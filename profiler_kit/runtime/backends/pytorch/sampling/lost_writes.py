"""Find writes through `flatten()` or `reshape()` of a weight, which go to a copy once the weight is channels_last.

Such a write may first come, or first change a value, after the steps that are compared. So it is found in the source.
"""

import ast
import os
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch.sampling import users_code
from profiler_kit.runtime.backends.pytorch.sampling.users_code import name_of, scope_of
from profiler_kit.runtime.source_file import FUNCTIONS, LOOPS, SourceFile, called

Stack = list[tuple[str, int]]

_COPIES = ("flatten", "reshape", "reshape_as", "ravel", "contiguous")
_VIEWS = ("detach", "view", "view_as", "narrow", "select", "squeeze", "unsqueeze", "t", "numpy", "items", "values")
_WEIGHTS = ("weight", "weight_orig", "grad", "data")
_ALL_WEIGHTS = ("parameters", "named_parameters", "state_dict")
_DEFINITIONS = (*FUNCTIONS, ast.ClassDef)


def is_reordered(weight: Tensor) -> bool:
    return weight.layout == torch.strided and not is_lazy(weight) and not weight.is_contiguous()


def stack() -> Stack:
    return [(os.path.abspath(each.f_code.co_filename), each.f_lineno) for each in functions.frames()]


def doubts(running: Stack) -> Iterator[str]:
    """`running` is the stack of a training step."""
    sources = users_code.sources()
    writes = [(source, node) for source in sources for node in source.nodes if _is_lost(source, node)]
    live = _live_definitions(sources, running) if writes else set()
    for source, node in writes:
        around = [each for each in source.around(node) if isinstance(each, _DEFINITIONS)]
        initializes = any({"init", "reset"} & set(each.name.split("_")) for each in around[:1])
        if live.issuperset(around) and not (initializes or _is_past(source, node, running)):
            yield (
                f"{source.where(source.statement_of(node))} writes through flatten(), reshape() or the like of a "
                "weight. In channels_last that is a copy, so the write is lost. Write to the weight itself."
            )


def _is_lost(source: SourceFile, node: ast.AST) -> bool:
    if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
        written = node.value
    elif isinstance(node, ast.AugAssign):
        written = node.target
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and called(node).endswith("_"):
        written = node.args[0] if name_of(node.func.value) in ("init", "torch") and node.args else node.func.value
    else:
        return False
    return "copy" in _origins(source, written, set()) and not _is_written_back(source, node, written)


def _origins(source: SourceFile, node: ast.AST, seen: set[str]) -> set[str]:
    """What an expression may be a view of: a `weight`, or what in channels_last is a `copy` of one."""
    if isinstance(node, ast.Name):
        if node.id in seen:
            return set()
        values = (_value_of(source, each) for each in source.bindings(node.id) if _same_scope(source, each, node))
        found = {origin for each in values if each for origin in _origins(source, each, seen | {node.id})}
        return found | ({"weight"} if node.id in ("weight", "param", "parameter") else set())
    if isinstance(node, ast.Subscript):
        return {"weight"} if getattr(node.slice, "value", None) == "params" else _origins(source, node.value, seen)
    if isinstance(node, ast.Attribute) and node.attr in _WEIGHTS:
        return _origins(source, node.value, seen) or {"weight"}
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        owner = node.args[0] if name_of(node.func.value) == "torch" and node.args else node.func.value
        if called(node) in _COPIES:
            return {"copy"} if _origins(source, owner, seen) else set()
        if called(node) in _VIEWS:
            return _origins(source, owner, seen)
        return {"weight"} if called(node) in _ALL_WEIGHTS else set()
    return set()


def _same_scope(source: SourceFile, binding: ast.AST, use: ast.AST) -> bool:
    return scope_of(source, binding) in (None, *source.around(use))


def _value_of(source: SourceFile, binding: ast.AST) -> ast.AST | None:
    """What a name is assigned, or loops over."""
    for each in source.around(binding):
        if isinstance(each, ast.For | ast.comprehension):
            return each.iter
        if not isinstance(each, ast.Tuple):
            return each.value if isinstance(each, ast.Assign | ast.AnnAssign | ast.NamedExpr) else None
    return None


def _is_written_back(source: SourceFile, write: ast.AST, written: ast.AST) -> bool:
    """Whether the copy then goes into a weight, as in `weight.copy_(flat.view_as(weight))`."""
    for node in ast.walk(scope_of(source, write) or source.tree):
        if isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Name):
            target, value = node.targets[0], node.value
        elif isinstance(node, ast.Call) and called(node) == "copy_" and node.args:
            target, value = getattr(node.func, "value", node), node.args[0]
        else:
            continue
        names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)}
        holds_it = name_of(written) in names or write in ast.walk(value)
        if holds_it and _origins(source, target, set()) == {"weight"}:
            return True
    return False


def _is_past(source: SourceFile, node: ast.AST, running: Stack) -> bool:
    """Whether it ran before the training's loop, in a function that is still running."""
    lines = (line for file, line in running if file == source.path)
    for statements in filter(None, map(source.statements_at, lines)):
        loop = next((each for each in statements if isinstance(each, LOOPS)), statements[-1])
        if scope_of(source, loop) is scope_of(source, node) and source.statement_of(node).lineno < loop.lineno:
            return True
    return False


def _live_definitions(sources: list[SourceFile], running: Stack) -> set[ast.AST]:
    """The functions and classes that are running, or that such code names. A trainer may call any method."""
    holders = {
        node: (source, next((each for each in source.around(node) if isinstance(each, _DEFINITIONS)), None))
        for source in sources
        for node in source.nodes
        if name_of(node) or isinstance(node, _DEFINITIONS)
    }
    live: set[ast.AST] = {
        node
        for node, (source, _) in holders.items()
        if isinstance(node, _DEFINITIONS)
        and any(file == source.path and line in source.line_numbers(node) for file, line in running)
    }
    while True:
        reached = {node: holder for node, (_, holder) in holders.items() if holder is None or holder in live}
        names = set(map(name_of, reached))
        new = {
            node
            for node, holder in reached.items()
            if isinstance(node, _DEFINITIONS) and (node.name in names or isinstance(holder, ast.ClassDef))
        }
        if new <= live:
            return live
        live |= new
