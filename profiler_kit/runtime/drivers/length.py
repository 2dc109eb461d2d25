"""Read how many steps a training is set to take, from the trainer or the `for` loops on the stack."""

import ast
import inspect
import linecache
import math
from collections.abc import Iterator
from itertools import pairwise
from types import FrameType
from typing import Any, NamedTuple

from profiler_kit.core.wall_time import Length
from profiler_kit.runtime import faults, functions

STEPS_READ = 3
"""The innermost loop must advance by as much in each, which shows how many of its turns make a step."""

_WRAPPERS = ("enumerate", "tqdm", "track", "iter")
_PURE: dict[str, Any] = {
    "range": range,
    "trange": range,
    "len": len,
    "int": int,
    "min": min,
    "max": max,
    "ceil": math.ceil,
}
_LIGHTNING = ("lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer")


class _Loops(NamedTuple):
    outer_turns: int
    turns: int
    position: int | None
    """The innermost loop's turn, if it is over a range."""

    may_end_early: bool
    place: str


class _Unknown(Exception):
    """The code does not say."""


class LengthReader:
    def __init__(self) -> None:
        self._seen: list[_Loops] = []
        self._trees: dict[str, ast.Module] = {}

    def read(self, epoch_batches: int | None, batches_per_step: int) -> Length | None:
        """Call it at each of the first `STEPS_READ` updates. What the last call gives holds."""
        with faults.ignored():  # It evaluates the script's own names.
            stack = list(functions.frames())[::-1]
            if length := next(filter(None, map(_of_trainer, stack)), None):
                return length
            self._seen = [*self._seen, self._loops(stack)][-STEPS_READ:]
            return self._length(epoch_batches, batches_per_step)
        return None

    def _length(self, epoch_batches: int | None, batches_per_step: int) -> Length | None:
        first, last = self._seen[0], self._seen[-1]
        if len(self._seen) < STEPS_READ or len({each._replace(position=0) for each in self._seen}) > 1:
            return None
        if first.position is None:
            steps = math.ceil(last.turns / batches_per_step) if last.turns == epoch_batches else 0
        else:
            positions = [each.position or 0 for each in self._seen]
            stride, *others = {(later - earlier) % last.turns for earlier, later in pairwise(positions)}
            starts_late = first.position >= stride and last.outer_turns > 1
            steps = math.ceil((last.turns - first.position) / stride) if stride and not (others or starts_late) else 0
        return Length(steps=steps * last.outer_turns, source=last.place, at_most=last.may_end_early) if steps else None

    def _loops(self, stack: list[FrameType]) -> _Loops:
        around = [(frame, node) for frame in stack for node in self._around(frame)]
        loops = [(frame, node) for frame, node in around if isinstance(node, ast.For)]
        if not loops or any(isinstance(node, ast.While) for _, node in around):
            raise _Unknown
        between = around[around.index(loops[0]) : around.index(loops[-1])]
        variables = {name for _, node in loops for name in _names(node.target)}
        if any(isinstance(node, ast.If) for _, node in between) or any(variables & _names(x.iter) for _, x in loops):
            raise _Unknown  # The outer loop's turns may differ.
        turns, position = [], None
        for frame, node in loops:
            iterable, position = _iterable_and_position(frame, node)
            turns.append(len(iterable))
        exits = (ast.Break, ast.Continue, ast.Return)
        may_end_early = any(isinstance(each, exits) for _, node in loops for each in ast.walk(node))
        place = functions.place(loops[0][0].f_code.co_filename, loops[0][1].lineno)
        return _Loops(math.prod(turns[:-1]), turns[-1], position, may_end_early, place)

    def _around(self, frame: FrameType) -> list[ast.stmt]:
        """The statements of this frame's function that enclose its line, from the outside in."""
        if not functions.is_users(file := frame.f_code.co_filename):
            return []
        if file not in self._trees:
            self._trees[file] = ast.parse("".join(linecache.getlines(file)))
        found: list[ast.stmt] = []
        for node in _enclosing(self._trees[file], frame.f_lineno):
            found = [] if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) else [*found, node]
        return [] if frame.f_code.co_name in ("<lambda>", "<listcomp>", "<genexpr>") else found


def _enclosing(parent: ast.AST, line: int) -> Iterator[ast.stmt]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0):
            yield node
            yield from _enclosing(node, line)


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _called(node: ast.AST) -> str | None:
    function = node.func if isinstance(node, ast.Call) else None
    return getattr(function, "id", None) or getattr(function, "attr", None)


def _iterable_and_position(frame: FrameType, loop: ast.For) -> tuple[Any, int | None]:
    is_function = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_function and {"locals", "vars"} & {*frame.f_code.co_names}:
        raise _Unknown  # Reading its variables would change the dict that it got from `locals()`.
    names = frame.f_globals | dict(frame.f_locals)
    if is_function and isinstance(frame.f_locals, dict):
        frame.f_locals.clear()  # The frame keeps this copy, which would keep a step's tensors alive.
    node, target = loop.iter, loop.target
    while isinstance(node, ast.Call) and _called(node) in _WRAPPERS:
        target = target.elts[1] if _called(node) == "enumerate" and isinstance(target, ast.Tuple) else target
        node = node.args[0]
    iterable = _value(node, names)
    iterable = getattr(iterable, "iterable", iterable)  # A progress bar's.
    if isinstance(iterable, range) and isinstance(target, ast.Name) and type(turn := names.get(target.id)) is int:
        return iterable, iterable.index(turn) if turn in iterable else None  # An inner loop may reuse the name.
    return iterable, None


def _value(node: ast.expr, names: dict[str, Any]) -> Any:
    """An expression's value, if it calls nothing that could have an effect."""
    if isinstance(node, ast.Call) and (function := _PURE.get(_called(node) or "")):
        return function(*(_value(each, names) for each in node.args))
    if isinstance(node, ast.BinOp):
        sides = (ast.Constant(_value(side, names)) for side in (node.left, node.right))
        node = ast.BinOp(next(sides), node.op, next(sides))
    elif any(isinstance(each, ast.Call | ast.NamedExpr) for each in ast.walk(node)):
        raise _Unknown
    return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "<profkit>", "eval"), names)


def _of_trainer(frame: FrameType) -> Length | None:
    """A resumed training has taken some of its steps before. This runs within an update, which is not yet counted."""
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "transformers.trainer" and function == "train":
        trainer, name = frame.f_locals["self"], "Trainer"
        total, done, epoch = trainer.state.max_steps, trainer.state.global_step, None
        callbacks = trainer.callback_handler.callbacks
    elif module in _LIGHTNING and function == "_run_stage":
        trainer, name = frame.f_locals["self"], "Lightning"
        total, callbacks = trainer.estimated_stepping_batches, trainer.callbacks
        # Its steps are batches, however many optimizers count towards `global_step`.
        done = trainer.fit_loop.epoch_loop._batches_that_stepped
        epoch = trainer.num_training_batches / trainer.accumulate_grad_batches
    else:
        return None
    if not 0 < total < math.inf:
        raise _Unknown
    return Length(
        steps=total - max(0, done - STEPS_READ + 1),
        source=name,
        at_most=any(_may_end_training(each) for each in callbacks),
        epoch_steps=math.ceil(epoch) if epoch and epoch < math.inf else None,
    )


def _may_end_training(callback: object) -> bool:
    return any(kind.__name__ in ("EarlyStopping", "EarlyStoppingCallback", "Timer") for kind in type(callback).__mro__)
