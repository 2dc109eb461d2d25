"""One of the user's Python files: its syntax tree, and where each node lies in its text."""

import ast
import itertools
import os
import re
from collections.abc import Iterator

from profiler_kit.core.edits import CannotEdit, read_source
from profiler_kit.core.facts import Place

Located = ast.stmt | ast.expr | ast.keyword
LOOPS = (ast.For, ast.AsyncFor, ast.While)
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
IMPORTS = (ast.Import, ast.ImportFrom)


def dotted(node: ast.AST) -> str:
    """The text of a name such as `self.net`. Empty for any other expression."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""


def called(call: ast.Call) -> str:
    """The last part of the name that it calls."""
    return call.func.attr if isinstance(call.func, ast.Attribute) else dotted(call.func)


class SourceFile:
    def __init__(self, path: str) -> None:
        self.path, self.name = path, os.path.basename(path)
        self.text, _, self.digest = read_source(path)
        try:
            self.tree = ast.parse(self.text)
        except (SyntaxError, ValueError):
            raise CannotEdit(f"{self.name} is no Python source") from None
        self.lines: list[str] = re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", self.text)
        self._starts = [0, *itertools.accumulate(map(len, self.lines))]
        self.newline = found[0] if (found := re.search(r"\r\n|\r|\n", self.text)) else "\n"
        self.nodes = list(ast.walk(self.tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.calls = [each for each in self.nodes if isinstance(each, ast.Call)]
        blocks = (each.body[0] for each in self.tree.body if isinstance(each, (*LOOPS, *FUNCTIONS, ast.If)))
        self.indent = next(filter(None, map(self.indent_of, blocks)), "    ")
        """One level of its indentation."""

    def where(self, node: Located) -> str:
        return f"{self.name}:{node.lineno}"

    def line_start(self, line: int) -> int:
        return self._starts[line - 1]

    def _offset(self, line: int, column: int) -> int:
        return self.line_start(line) + len(self.lines[line - 1].encode()[:column].decode())

    def start(self, node: Located) -> int:
        return self._offset(node.lineno, node.col_offset)

    def end(self, node: Located) -> int:
        return self._offset(node.end_lineno or 0, node.end_col_offset or 0)

    def line_numbers(self, node: Located) -> range:
        return range(node.lineno, (node.end_lineno or 0) + 1)

    def indent_of(self, node: Located) -> str:
        """Of the line on which it starts."""
        line = self.lines[node.lineno - 1]
        return line[: len(line) - len(line.lstrip(" \t"))]

    def whole_lines(self, statement: ast.stmt) -> tuple[int, int]:
        """The span of its lines, which it must have to itself."""
        start, end = self.line_start(statement.lineno), self.line_start(self.line_numbers(statement).stop)
        before, after = self.text[start : self.start(statement)], self.text[self.end(statement) : end]
        if before.strip() or after.partition("#")[0].strip():
            raise CannotEdit(f"{self.where(statement)} has several statements")
        return start, end

    def node_at(self, place: Place) -> ast.Call | ast.keyword | ast.With:
        """Python may move a call's start to its method's name, so the end decides."""
        end = place.end_line, place.end_column
        kinds = (each for each in self.nodes if isinstance(each, ast.Call | ast.keyword | ast.With))
        found = [each for each in kinds if (each.end_lineno, each.end_col_offset) == end]
        exact = [each for each in found if (each.lineno, each.col_offset) == (place.line, place.column)]
        if nodes := exact or [each for each in found if isinstance(each, ast.Call)]:
            return nodes[0]
        raise CannotEdit(f"{self.name}:{place.line} is no plain call")

    def call_at(self, place: Place) -> ast.Call:
        if not isinstance(node := self.node_at(place), ast.Call):
            raise CannotEdit(f"{self.name}:{place.line} is no plain call")
        return node

    def around(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes that hold it, from the inside out."""
        while node in self.parents:
            yield (node := self.parents[node])

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return next(each for each in (node, *self.around(node)) if isinstance(each, ast.stmt))

    def statements_at(self, line: int) -> list[ast.stmt]:
        """Those that hold a line, within its own function and from the outside in."""
        found = [each for each in self.nodes if isinstance(each, ast.stmt) and line in self.line_numbers(each)]
        return list(itertools.takewhile(lambda each: not isinstance(each, FUNCTIONS), found[::-1]))[::-1]

    def block_of(self, statement: ast.stmt) -> list[ast.stmt]:
        blocks = (value for _, value in ast.iter_fields(self.parents[statement]) if isinstance(value, list))
        return next(block for block in blocks if statement in block)

    def bindings(self, name: str) -> list[ast.AST]:
        """All that gives this name a value, in any scope."""

        def bound(node: ast.AST) -> str | None:
            if isinstance(node, ast.alias):
                return node.asname or node.name.partition(".")[0]
            if isinstance(node, ast.Name):
                return None if isinstance(node.ctx, ast.Load) else node.id
            return node.arg if isinstance(node, ast.arg) else getattr(node, "name", None)

        return [each for each in self.nodes if bound(each) == name]

    def check_indentable(self, statement: ast.stmt) -> None:
        strings = (each for each in ast.walk(statement) if isinstance(each, ast.Constant | ast.JoinedStr))
        if any(each.lineno != each.end_lineno for each in strings):
            raise CannotEdit(f"{self.where(statement)} holds a string of several lines")
