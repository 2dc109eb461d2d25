"""Collect edits to the user's files that keep their comments and layout. It knows no framework, and writes no file."""

import ast
import copy
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from msgspec import structs

from profiler_kit.core.edits import Argument, CannotEdit, Edit, Edits, edited, read_source
from profiler_kit.runtime import places
from profiler_kit.runtime.source_file import FUNCTIONS, IMPORTS, Located, SourceFile, called, dotted

_FOLLOW = {"num_workers": ("persistent_workers", "prefetch_factor")}
"""Arguments that should change along with another."""


def literal(value: object) -> str:
    return json.dumps(value) if isinstance(value, str) else repr(value)


@dataclass
class _Pending:
    edits: list[Edit] = field(default_factory=list)
    imports: dict[tuple[str, str], Edit | None] = field(default_factory=dict)
    """For each file and module that an edit uses, the edit that imports it, if one must."""

    removed: list[tuple[SourceFile, ast.stmt]] = field(default_factory=list)
    dissolved: dict[ast.AST, int] = field(default_factory=dict)
    """Each `with` that is taken out, and by how many characters its block moves to the left."""

    entries: list[tuple[SourceFile, ast.expr, str]] = field(default_factory=list)
    """What is to override a mapping that a call unpacks."""

    arguments: list[Argument] = field(default_factory=list)
    catches: list[str] = field(default_factory=list)


class Editor:
    def __init__(self, paths: list[str]) -> None:
        """`paths` are the user's files that the script has imported, with its main file first."""
        self._paths = list(dict.fromkeys(map(os.path.realpath, paths)))
        self._files: dict[str, SourceFile] = {}
        self._pending, self._settings, self.left_out = _Pending(), list[str](), dict[str, str]()

    def file(self, path: str) -> SourceFile:
        if (path := os.path.realpath(os.path.join(places.STARTED_IN, path))) not in self._files:
            self._files[path] = SourceFile(path)
        return self._files[path]

    def files_with(self, pattern: str) -> Iterator[SourceFile]:
        for path in self._paths:
            with suppress(CannotEdit):
                if re.search(pattern, read_source(path)[0]):
                    yield self.file(path)

    def mentions(self, pattern: str) -> int:
        return sum(len(re.findall(pattern, file.text)) for file in self.files_with(pattern))

    @contextmanager
    def setting(self, name: str) -> Iterator[None]:
        """A setting gets all its edits, or none."""
        before = _Pending(**{key: copy.copy(value) for key, value in vars(self._pending).items()})
        try:
            yield
            edits = self._all_edits()
            for file in [file for file in self._files.values() if any(each.file == file.path for each in edits)]:
                ast.parse(edited(file.text, [each for each in edits if each.file == file.path]))
            self._settings.append(name)
        except (CannotEdit, SyntaxError) as error:
            self._pending = before
            self.left_out[name] = str(error) if isinstance(error, CannotEdit) else "the edited code does not parse"

    def result(self) -> Edits:
        edits, pending = self._all_edits(), self._pending
        return Edits(
            settings=self._settings,
            edits=edits,
            digests={each.file: self._files[each.file].digest for each in edits},
            arguments=list(dict.fromkeys(pending.arguments)),
            catches=list(dict.fromkeys(pending.catches)),
            left_out=self.left_out,
        )

    def catch(self, text: str) -> None:
        """Say what the user gives up."""
        self._pending.catches.append(text)

    def give_argument(self, argument: Argument) -> None:
        self._pending.arguments.append(argument)

    def replace(self, file: SourceFile, start: int, end: int, text: str) -> None:
        self._pending.edits.append(Edit(file.path, start, end, text))

    def _indent(self, file: SourceFile, statement: ast.stmt) -> str:
        return file.indent_of(statement)[sum(self._pending.dissolved.get(x, 0) for x in file.around(statement)) :]

    def _insertion(self, file: SourceFile, at: int, indent: str, lines: list[str]) -> Edit:
        """`lines` are indented by four spaces a level."""
        own = (re.sub(r"^(    )+", lambda found: file.indent * (len(found[0]) // 4), line) for line in lines)
        text = "".join(f"{indent * bool(line)}{line}{file.newline}" for line in own)
        return Edit(file.path, at, at, file.newline * (at > 0 and file.text[at - 1] not in "\r\n") + text)

    def insert_after(self, file: SourceFile, statement: ast.stmt, lines: list[str]) -> None:
        at = file.whole_lines(statement)[1]
        self._pending.edits.append(self._insertion(file, at, self._indent(file, statement), lines))

    def insert_before(self, file: SourceFile, statement: ast.stmt, lines: list[str]) -> None:
        """Above its comment too."""
        file.whole_lines(statement)
        line, block = statement.lineno, file.block_of(statement)
        above = block[index - 1].end_lineno if (index := block.index(statement)) else None
        while above and line - 1 > above and file.lines[line - 2].lstrip().startswith("#"):
            line -= 1
        self._pending.edits.append(self._insertion(file, file.line_start(line), self._indent(file, statement), lines))

    def at_start(self, module: str, lines: list[str], file: SourceFile | None = None) -> None:
        """After a file's imports, or else the main file's, so that a process which imports it anew runs them too."""
        if not self._paths:
            raise CannotEdit("the script is a library's")
        file = file or self.file(self._paths[0])
        imports = [each for each in file.tree.body if isinstance(each, IMPORTS)]
        if not imports:
            raise CannotEdit(f"{file.name} has no imports at its top")
        index = file.tree.body.index(next((each for each in imports if _package(each) == module), imports[-1]))
        while file.tree.body[index + 1 :] and isinstance(file.tree.body[index + 1], IMPORTS):
            index += 1
        self.need(file, module, last := file.tree.body[index], inclusive=True)
        blank = self._insertion(file, file.whole_lines(last)[1], "", [""])
        self._pending.edits += [] if blank in self._pending.edits else [blank]
        self.insert_after(file, last, lines)

    def need(self, file: SourceFile, module: str, statement: ast.stmt, *, inclusive: bool = False) -> None:
        """Have a module imported where this statement runs. `inclusive` is for lines that follow the statement."""
        bindings = file.bindings(module)
        if not all(isinstance(each, ast.alias) and each.name.partition(".")[0] == module for each in bindings):
            raise CannotEdit(f"{file.name} uses the name {module} for something else")
        line, holders = statement.lineno + inclusive, list(file.around(statement))
        imports = [each for each in file.tree.body if isinstance(each, IMPORTS) and each.lineno < line]
        found = [file.statement_of(each) for each in bindings]
        if any(each.lineno < line and file.parents[each] in holders for each in found):
            self._pending.imports.setdefault((file.path, module), None)
            return
        scopes = {next((x for x in file.around(each) if isinstance(x, FUNCTIONS)), None) for each in found}
        if not imports or not scopes.isdisjoint(holders):
            raise CannotEdit(f"{file.name} has no place to import {module}")
        # Never before the script's own import of a framework: it may first set variables that the import reads.
        if module in sys.stdlib_module_names:
            earlier = {name for name in sys.stdlib_module_names if name < module}
            first = next((each for each in imports if _package(each) not in earlier), None)
        else:
            first = next((each for each in imports if _package(each) == module), None)
        at = file.whole_lines(first)[0] if first else file.whole_lines(imports[-1])[1]
        known = self._pending.imports.get((file.path, module))
        if not known or at < known.start:
            self._pending.imports[file.path, module] = self._insertion(file, at, "", [f"import {module}"])

    def wrap(self, file: SourceFile, statement: ast.stmt, header: str) -> None:
        """Make it the block of a line such as `with ...:`."""
        file.whole_lines(statement)
        file.check_indentable(statement)
        start, numbers = file.start(statement), file.line_numbers(statement)
        self.replace(file, start, start, f"{header}{file.newline}{self._indent(file, statement)}{file.indent}")
        for at in (file.line_start(number) for number in numbers[1:] if file.lines[number - 1].strip()):
            self.replace(file, at, at, file.indent)

    def dissolve(self, file: SourceFile, statement: ast.With) -> None:
        """Take a `with` out, and keep its block."""
        file.check_indentable(statement)
        outer, inner = file.indent_of(statement), file.indent_of(statement.body[0])
        if len(statement.items) > 1 or statement.items[0].optional_vars:
            raise CannotEdit(f"the `with` of {file.where(statement)} does more than that")
        if statement.items[0].context_expr.end_lineno != statement.lineno or inner == outer:
            raise CannotEdit(f"the `with` of {file.where(statement)} has no line of its own")
        self.replace(file, file.line_start(statement.lineno), file.line_start(statement.lineno + 1), "")
        self._pending.dissolved[statement] = width = len(inner) - len(outer)
        for number in file.line_numbers(statement)[1:]:
            if file.lines[number - 1].startswith(inner):
                self.replace(file, at := file.line_start(number), at + width, "")

    def remove_call(self, file: SourceFile, call: ast.Call) -> None:
        if not isinstance(statement := file.parents[call], ast.Expr):
            raise CannotEdit(f"{file.where(call)} uses the call's result")
        file.whole_lines(statement)
        self._pending.removed.append((file, statement))

    def set_keyword(self, file: SourceFile, call: ast.Call, name: str, value: object, code: str | None = None) -> None:
        """Give a call an argument. `code` is how a new one is written, if not as the value itself."""
        if given := next((each for each in call.keywords if each.arg == name), None):
            return self.set_value(file, given.value, value, code)
        unpacked = [each.value for each in call.keywords if not each.arg]
        if any(isinstance(each, ast.Starred) for each in call.args) or unpacked[1:] or not all(map(dotted, unpacked)):
            raise CannotEdit(f"the call at {file.where(call)} unpacks its arguments, which may hold {name}")
        if unpacked:  # A keyword beside it would raise an error whenever the mapping has that key.
            return self._pending.entries.append((file, unpacked[0], f"{literal(name)}: {code or literal(value)}"))
        new, close = f"{name}={code or literal(value)}", file.end(call) - 1
        arguments: list[Located] = [*call.args, *call.keywords]
        if not arguments:
            return self.replace(file, close, close, new)
        last = max(arguments, key=file.end)
        rest = re.sub(r"#[^\r\n]*", lambda found: " " * len(found[0]), file.text[file.end(last) : close])
        if "," in rest and (ending := re.search(r"[\r\n]([ \t]*)\Z", rest)):  # The call has a line for each argument.
            at = close - len(ending[1])
            return self.replace(file, at, at, f"{file.indent_of(last)}{new},{file.newline}")
        at = file.end(last) + rest.rfind(")") + 1
        self.replace(file, at, at, f", {new}")

    def set_value(self, file: SourceFile, node: ast.expr, value: object, code: str | None = None) -> None:
        """Change a value where the script takes it from: its option, its constant, or else the expression itself."""
        if isinstance(node, ast.Constant) and node.value == value:
            return
        if argument := self.argument_for(node, value):
            return self.give_argument(argument)
        if isinstance(node, ast.Name) and len(bindings := file.bindings(node.id)) == 1:
            source = file.parents[bindings[0]]
            uses = [file.parents[x] for x in file.nodes if isinstance(x, ast.Name) and x.id == node.id]
            names = {getattr(each, "arg", None) for each in uses if each is not source}
            # One that serves something else too, such as a pool's size, must keep its value.
            is_only_for_this = len(names) == 1 and None not in names and self.mentions(rf"\b{node.id}\b") == len(uses)
            if isinstance(source, ast.Assign) and isinstance(source.value, ast.Constant) and is_only_for_this:
                node, code = source.value, None
        self.replace(file, file.start(node), file.end(node), code or literal(value))

    def argument_for(self, node: ast.expr, value: object) -> Argument | None:
        """What gives this value to an expression such as `args.workers`, if argparse fills that.

        An option that the script also reads for something else would change that too.
        """
        if isinstance(node, ast.Call) and dotted(node.func) == "int" and len(node.args) == 1:
            node = node.args[0]
        if not (isinstance(node, ast.Attribute) and dotted(node)) or dotted(node.value) == "self" or value is None:
            return None
        if self._is_read_elsewhere(node):
            return None
        calls = (call for file in self.files_with("add_argument") for call in file.calls)
        for call in (each for each in calls if called(each) == "add_argument"):
            flags = [str(x.value) for x in call.args if isinstance(x, ast.Constant) and str(x.value).startswith("-")]
            flags.sort(key=lambda flag: not flag.startswith("--"))
            given = {each.arg: getattr(each.value, "value", each.value) for each in call.keywords}
            if not flags or given.get("dest", flags[0].lstrip("-").replace("-", "_")) != node.attr:
                continue
            if given.get("action") == "store_true" and (value is True or not (value or {*flags}.isdisjoint(sys.argv))):
                return Argument(tuple(flags), (flags[0],) if value else (), takes_value=False)
            if not (isinstance(value, bool) or given.keys() & {"action", "nargs"}):
                return Argument(tuple(flags), (flags[0], str(value)))
        return None

    def _is_read_elsewhere(self, option: ast.Attribute) -> bool:
        reads = {
            node: _purpose(file, node)
            for file in self.files_with(rf"\.{option.attr}\b")
            for node in file.nodes
            if isinstance(node, ast.Attribute) and node.attr == option.attr and dotted(node.value) != "self"
        }
        own = reads.pop(option, None)
        return any(each is None or each not in (own, "print", *_FOLLOW.get(own or "", ())) for each in reads.values())

    def _all_edits(self) -> list[Edit]:
        pending = self._pending
        removals = [each for file in self._files.values() for each in self._removals(file)]

        def is_kept(edit: Edit) -> bool:
            spans = (each for each in removals if each.file == edit.file)
            return not any(each.start < edit.end and edit.start < each.end >= edit.end for each in spans)

        edits = [*filter(None, pending.imports.values()), *filter(is_kept, pending.edits), *removals]
        for file, mapping in dict.fromkeys(each[:2] for each in pending.entries):
            entries = ", ".join(dict.fromkeys(text for _, owner, text in pending.entries if owner is mapping))
            edits.append(Edit(file.path, file.start(mapping), file.end(mapping), f"{{**{dotted(mapping)}, {entries}}}"))
        merged: list[Edit] = []
        for edit in dict.fromkeys(edits):
            # Of two arguments for a call that had none, the second needs a comma.
            is_first = edit.start == edit.end and re.match(r"\w+=", edit.text)
            follows = is_first and any((each.file, each.end) == (edit.file, edit.start) for each in merged)
            merged.append(structs.replace(edit, text=f", {edit.text}") if follows else edit)
        return merged

    def _removals(self, file: SourceFile) -> Iterator[Edit]:
        """An `if` that is left empty goes too, and so does an import that is left unused."""
        removed = list(dict.fromkeys(statement for owner, statement in self._pending.removed if owner is file))
        for statement in removed:  # It grows.
            parent = file.parents[statement]
            if isinstance(parent, ast.If) and parent not in removed and {*parent.body} <= {*removed}:
                acts = (x for x in ast.walk(parent.test) if isinstance(x, ast.Call | ast.NamedExpr))
                only_asks = all(isinstance(each, ast.Call) and called(each) == "is_available" for each in acts)
                is_elif = file.text.startswith("elif", file.start(parent))
                removed += [parent] if only_asks and not (parent.orelse or is_elif) else []
        gone = {node for statement in removed for node in ast.walk(statement)}
        names = [each for each in file.nodes if isinstance(each, ast.Name)]
        unused = {each.id for each in names if each in gone} - {each.id for each in names if each not in gone}
        unused &= sys.stdlib_module_names - {x for path, x in self._pending.imports if path == file.path}
        for each in (each for each in file.tree.body if isinstance(each, ast.Import)):
            kept = [alias for alias in each.names if alias.asname or alias.name not in unused]
            if not kept and file.lines[each.lineno - 1].strip() == file.text[file.start(each) : file.end(each)]:
                removed.append(each)
            elif kept and kept != each.names:
                yield Edit(file.path, file.start(each), file.end(each), ast.unparse(ast.Import(kept)))
        for statement in (each for each in removed if file.parents[each] not in removed):
            block = file.block_of(statement)
            stays = {*block} <= {*removed} and statement is block[0]
            text = f"{self._indent(file, statement)}pass{file.newline}" if stays else ""
            yield Edit(file.path, *file.whole_lines(statement), text)


def _purpose(file: SourceFile, node: ast.AST) -> str | None:
    """The keyword or key that an expression is a part of the value of, or "print" where it is only shown."""
    is_passed_on = False
    while not isinstance(parent := file.parents[node], ast.stmt):
        if isinstance(parent, ast.keyword):
            return parent.arg
        if isinstance(parent, ast.Dict):
            keys = (key for key, value in zip(parent.keys, parent.values, strict=True) if value is node)
            return next((str(key.value) for key in keys if isinstance(key, ast.Constant)), None)
        if isinstance(parent, ast.Call) and called(parent) in ("print", "info", "debug"):
            return None if is_passed_on else "print"
        is_passed_on |= isinstance(parent, ast.Call)
        node = parent
    return None


def _package(statement: ast.Import | ast.ImportFrom) -> str:
    name = statement.names[0].name if isinstance(statement, ast.Import) else statement.module or ""
    return name.partition(".")[0]
