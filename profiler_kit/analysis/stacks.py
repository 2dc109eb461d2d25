"""Read one sampled stack: which line it is charged to, and whether it only waits for another thread or process."""

import functools
import re
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

from profiler_kit.core.lines import OURS, is_users, short_path
from profiler_kit.core.measurement import DATA

# Libraries that do a line's work. Any other, such as a trainer or a model's, can stand in for the user's code.
_BENEATH_A_LINE = sys.stdlib_module_names | {
    "torch", "numpy", "scipy", "pandas", "pyarrow", "PIL", "tensorflow", "jax", "paddle", "tqdm", "wrapt", "",
}  # fmt: skip
_ONLY_PASSES_ON = re.compile(
    r".*<.*|(.*\.)?_*(wrap|inner|decorate|fn$).*|Module\._.*call_impl|Sequential\.forward|Compose\..*|Transform\..*"
    r"|(DataLoader|_\w+DataLoaderIter)\.(__\w+__|_\w+_data|_get_iterator)|_\w+Fetcher\.fetch|Subset\..*|tqdm\.__iter__"
)
_BLOCKED = {
    "Condition.wait", "_PollLikeSelector.select", "Connection._recv", "recvfds", "SemLock.__enter__",
    "Queue.get", "Queue.put",
}  # fmt: skip
_AWAITS_A_RESULT = {
    "Queue.get", "SimpleQueue.get", "Future.result", "as_completed", "IMapIterator.next", "ApplyResult.get",
    "_ConnectionBase.recv",
}  # fmt: skip
_SURE_PHASES = {"_engine_run_backward": "backward", "_BaseDataLoaderIter.__next__": DATA}
_UPDATES = ("_single_tensor_", "_multi_tensor_", "_fused_")
"""Within an optimizer's `step`, which may itself run forward and backward in a closure."""

_STARTS_A_PROCESS = {"BaseProcess._bootstrap", "spawn_main"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = Sequence[Frame]
"""The outermost frame first."""


class Location(NamedTuple):
    file: str
    line: int
    function: str
    calls: str | None


def place_of(stack: Stack, loop_lines: Collection[tuple[str, int]] = ()) -> Location | None:
    """The deepest line of the user's own.

    Where that line holds a trainer's whole loop, or a loader's work lies beneath it, a library's function stands in.
    """
    stack = [frame for frame in own_part(stack) if not frame.file.startswith((OURS, "<profkit"))]
    at = _last([is_users(frame.file) for frame in stack])
    fetch = _last(list(map(_is_fetch, stack)))
    if at < 0 or fetch > at or stack[at][:2] in loop_lines:
        first = max(at, fetch) + 1
        library = [index >= first and _package(frame.file) not in _BENEATH_A_LINE for index, frame in enumerate(stack)]
        named = [_is_named(frame.function) for frame in stack]
        functions = [all(each) for each in zip(library, named, strict=True)]
        methods = [found and "." in frame.function for found, frame in zip(functions, stack, strict=True)]
        at = next((index for index in (_last(methods), _last(functions), at, _last(named)) if index >= 0), -1)
    if at < 0:
        return None
    file, line, function = stack[at]
    called = next((frame for frame in stack[at + 1 :] if _is_named(frame.function)), None)
    return Location(file, line, _function(function), called and _name(called))


def own_part(stack: Stack) -> Stack:
    """Without the frames that a forked process still has of its parent."""
    return stack[_last([frame.function == "BaseProcess._bootstrap" for frame in stack]) + 1 :]


def is_fetching(stack: Stack) -> bool:
    """Whether it is making a DataLoader's batch."""
    return any(map(_is_fetch, own_part(stack)))


def is_blocked(stack: Stack) -> bool:
    """Whether it waits for another thread or process. Within a dataset, that is the dataset's work."""
    return bool(stack) and stack[-1].function in _BLOCKED and not is_users(stack[-1].file) and not is_fetching(stack)


def awaits_a_result(stack: Stack) -> bool:
    """Whether it waits for something that another thread or process is making, such as a batch."""
    return is_blocked(stack) and any(frame.function in _AWAITS_A_RESULT for frame in own_part(stack))


def is_working(stack: Stack, *, in_child: bool) -> bool:
    """Whether a thread or a child process is running the user's code, or a loader's. Another rank is neither."""
    if is_fetching(stack):
        return True
    is_helper = not in_child or any(frame.function in _STARTS_A_PROCESS for frame in stack)
    return is_helper and not is_blocked(stack) and any(is_users(frame.file) for frame in own_part(stack))


def sure_phase(stack: Stack) -> str | None:
    """The phase that a stack of the loop's own thread must be in, where its frames tell."""
    updates = any("/torch/optim/" in frame.file and frame.function.startswith(_UPDATES) for frame in stack)
    return next(filter(None, (_SURE_PHASES.get(frame.function) for frame in stack)), "update" if updates else None)


def is_profkits(stack: Stack) -> bool:
    """Whether profkit is at work between two steps, or a trial waits for its turn."""
    return any(frame.function == "UserLoop._advance" and frame.file.startswith(OURS) for frame in stack)


@functools.cache
def _is_named(function: str) -> bool:
    return not _ONLY_PASSES_ON.fullmatch(function)


def _is_fetch(frame: Frame) -> bool:
    return frame.file.endswith("/torch/utils/data/_utils/fetch.py")


def _last(flags: list[bool]) -> int:
    return max((index for index, flag in enumerate(flags) if flag), default=-1)


@functools.cache
def _package(file: str) -> str:
    """Empty for generated code."""
    path = short_path(file, "").removeprefix("<frozen ")
    return re.split(r"[/.<>]", path, maxsplit=1)[0]


def _function(qualified: str) -> str:
    """A comprehension counts as the function around it."""
    return re.sub(r"(\.<locals>)?\.<(listcomp|dictcomp|setcomp|genexpr)>", "", qualified).rpartition("<locals>.")[2]


def _name(frame: Frame) -> str:
    """`Conv2d.forward` or `json.loads`."""
    return (
        frame.function
        if "." in frame.function or not _package(frame.file)
        else f"{_package(frame.file)}.{frame.function}"
    )
