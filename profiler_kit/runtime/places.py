"""Where in the user's code a call was made."""

import ast
import itertools
import linecache
import os
from types import CodeType, FrameType
from typing import Any, NamedTuple

from profiler_kit.core.facts import Place
from profiler_kit.runtime import functions

STARTED_IN = os.getcwd() + os.sep


def _relative(file: str) -> str:
    return os.path.abspath(file).removeprefix(STARTED_IN)


def users_frame() -> FrameType | None:
    """The deepest frame of the user's own."""
    return next((each for each in functions.frames() if functions.is_users(each.f_code.co_filename)), None)


def of_call(frame: FrameType | None) -> Place | None:
    """The call that this frame is making."""
    return _of_instruction(frame.f_code, frame.f_lasti, frame.f_lineno) if frame else None


def _of_instruction(code: CodeType, offset: int, or_line: int) -> Place:
    line, end_line, column, end_column = next(itertools.islice(code.co_positions(), offset // 2, None))
    return Place(_relative(code.co_filename), line or or_line, column, end_line, end_column)


class Call(NamedTuple):
    """A call that a frame of the user's was making. It keeps none of a function's variables alive."""

    code: CodeType
    offset: int
    is_direct: bool
    """Whether no other function lay between it and the callee in question."""

    variables: dict[str, Any]
    """Its module's, for a call outside any function."""

    @classmethod
    def of(cls, frame: FrameType, callees_caller: FrameType) -> "Call":
        variables = frame.f_globals if frame.f_code.co_name == "<module>" else {}
        return cls(frame.f_code, frame.f_lasti, frame is callees_caller, variables)

    @property
    def place(self) -> Place:
        return _of_instruction(self.code, self.offset, self.code.co_firstlineno)


def of_keyword(name: str) -> Place | None:
    """An argument given by this name, in the user's files that are on the stack."""
    for file in filter(functions.is_users, dict.fromkeys(each.f_code.co_filename for each in functions.frames())):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.keyword) and node.arg == name and getattr(node.value, "value", True):
                return Place(_relative(file), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
    return None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
