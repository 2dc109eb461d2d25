"""The Python statements that the working tree has changed since a commit."""

import ast
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from profiler_kit.core.provenance import git, is_installed

Statement = tuple[int, int]
"""Its first and last line. Of a compound statement, only the header."""

_HUNK = re.compile(r"^@@ -\S+ \+(\d+)(?:,(\d+))? @@", re.MULTILINE)
_COMPILED_BY = re.compile(r"jit|vectorize|stencil")
"""Decorators such as Numba's and Triton's, whose functions never run as Python."""


def changed_statements(root: Path, commit: str) -> dict[Path, list[Statement]]:
    tracked = git(root, "diff", "-z", "--name-only", "--no-renames", "--diff-filter=AM", commit, "--", "*.py")
    new = git(root, "ls-files", "-zo", "--exclude-standard", "--", "*.py").split("\0")
    found = {}
    for name in filter(None, [*tracked.split("\0"), *new]):
        if is_installed(file := root / name) or not file.is_file():
            continue
        source = file.read_bytes()
        lines = set(range(1, len(source.splitlines()) + 1)) if name in new else _changed_lines(root, commit, name)
        if statements := statements_at(source, lines):
            found[file.resolve()] = statements
    return found


def _changed_lines(root: Path, commit: str, name: str) -> set[int]:
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--inter-hunk-context=0")
    hunks = _HUNK.findall(git(root, "diff", "-U0", *plain, commit, "--", f":(literal){name}"))
    return {line for start, count in hunks for line in range(int(start), int(start) + int(count or 1))}


def statements_at(source: bytes, lines: set[int]) -> list[Statement]:
    """Those that have code on one of these lines, and that Python can be seen to run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            runnable = set(_lines_with_code(compile(tree, "changed", "exec", dont_inherit=True)))
    except (SyntaxError, ValueError):  # A template, or a file for another Python.
        return []
    texts = enumerate(source.splitlines(), 1)
    lines = lines & {number for number, text in texts if text.strip()[:1] not in (b"", b"#")}
    spans = {(first, last): set(range(first, last + 1)) for first, last in _statements(tree)}
    return sorted(statement for statement, own in spans.items() if own & lines and own & runnable)


def _lines_with_code(code: CodeType) -> Iterator[int | None]:
    yield from (line for _, _, line in code.co_lines())
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _lines_with_code(inner)


def _statements(node: ast.AST) -> Iterator[Statement]:
    decorators = getattr(node, "decorator_list", [])
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # A docstring.
    inner = [x for x in ast.iter_child_nodes(node) if isinstance(x, ast.stmt | ast.ExceptHandler | ast.match_case)]
    if isinstance(node, ast.stmt | ast.ExceptHandler):
        header = [x for child in ast.iter_child_nodes(node) if child not in inner for x in ast.walk(child)]
        ends = [getattr(each, "end_lineno", 0) for each in (header if inner else [node])]
        yield min(each.lineno for each in [node, *decorators]), max([node.lineno, *ends])
    if not any(_COMPILED_BY.search(ast.unparse(each)) for each in decorators):
        for child in inner:
            yield from _statements(child)
