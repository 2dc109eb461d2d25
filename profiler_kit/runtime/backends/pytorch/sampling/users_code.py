"""The user's source, for what a training may do after the steps that are compared."""

import ast
import os
import sys
from contextlib import suppress

from profiler_kit.core.edits import CannotEdit
from profiler_kit.runtime import functions
from profiler_kit.runtime.source_file import FUNCTIONS, SourceFile

Scope = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def imported_files() -> list[str]:
    found = {sys.executable, sys.argv[0]}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in sys.stdlib_module_names:
            found |= {file} if "." not in name or functions.is_users(file) else set()
    return sorted(os.path.abspath(file) for file in found if os.path.isfile(file))


def sources() -> list[SourceFile]:
    found = []
    for file in imported_files():
        if file.endswith(".py") and functions.is_users(file):
            with suppress(CannotEdit, OSError, RecursionError):
                found.append(SourceFile(file))
    return found


def scope_of(source: SourceFile, node: ast.AST) -> Scope | None:
    """The function that holds a node."""
    return next((each for each in source.around(node) if isinstance(each, (*FUNCTIONS, ast.Lambda))), None)


def name_of(node: ast.AST) -> str:
    """Of a variable or an attribute."""
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
