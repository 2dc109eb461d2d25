"""Where in the user's code a call was made."""

import ast
import itertools
import linecache
import os
from types import FrameType

from profiler_kit.core.facts import Place
from profiler_kit.runtime import functions

_STARTED_IN = os.getcwd() + os.sep


def _relative(file: str) -> str:
    return os.path.abspath(file).removeprefix(_STARTED_IN)


def users_frame() -> FrameType | None:
    """The deepest frame of the user's own."""
    return next((each for each in functions.frames() if functions.is_users(each.f_code.co_filename)), None)


def of_call(frame: FrameType | None) -> Place | None:
    """The call that this frame is making."""
    if frame is None:
        return None
    line, end_line, column, end_column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    return Place(_relative(frame.f_code.co_filename), line or frame.f_lineno, column, end_line, end_column)


def of_keyword(name: str) -> Place | None:
    """An argument given by this name, in the user's files that are on the stack."""
    for file in filter(functions.is_users, dict.fromkeys(each.f_code.co_filename for each in functions.frames())):
        for node in ast.walk(ast.parse("".join(linecache.getlines(file)))):
            if isinstance(node, ast.keyword) and node.arg == name and getattr(node.value, "value", True):
                return Place(_relative(file), node.lineno, node.col_offset, node.end_lineno, node.end_col_offset)
    return None


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]
