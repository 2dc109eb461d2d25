"""Read a TOML file of options and named studies."""

import codecs
import io
import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from profiler_kit.core import limits, readers, values
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.options import going_to, options_of, read_options
from profiler_kit.measure.request.study import merge

MAX_FILE_BYTES = 1_000_000
MAX_STUDIES = 1_000

_TABLES = [name for name, row in options_of("run").items() if row.takes_table]
_LONG_KEY = re.compile(
    rf"""(?<![\w\\-])(?:(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{limits.MAX_DEPTH}}}"""
)
"""tomllib takes quadratic time in the number of a key's parts."""


def read_study_file(path: Path, *, for_script: bool) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """The checked options of the defaults, and those of each study by its name."""

    def read(table: dict[str, Any], where: str = "") -> dict[str, Any]:
        try:
            options = read_options("run", _with_typed_booleans(table) if for_script else table, for_script=for_script)
        except ProfkitError as error:
            raise ProfkitError(f"{path}{where}: {error.message}", error.hint) from None
        if "model" in options:
            options["model"] = [_beside(path, model) for model in options["model"]]
        return options

    defaults: dict[str, Any] = {}
    named: dict[str, dict[str, Any]] = {}
    top_level = {}
    for key, value in _parse(path, for_script).items():
        if values.fold(key) == "defaults" and isinstance(value, dict):
            defaults = merge(defaults, read(value, f", [{key}]"))
        elif values.fold(key) == "study":
            if not isinstance(value, dict) or not all(isinstance(table, dict) for table in value.values()):
                raise ProfkitError(f"{path} has a study without a name.", "Start each one with [study.NAME].")
            if len(named) + len(value) > MAX_STUDIES:
                raise ProfkitError(f"{path} has more than {MAX_STUDIES:,} studies.", "Split the file.")
            for name, table in value.items():
                if name in named:
                    raise ProfkitError(f"{path} has two studies named {name!r}.", "Rename one.")
                named[name] = own = read(table, where := f", study {name!r}")
                if shared := [*going_to("run", own), *going_to("output", own)]:
                    raise ProfkitError(
                        f"{path}{where}: {shared[0]} applies to the whole run.", "Move it to [defaults]."
                    )
        elif isinstance(value, dict) and values.fold(key) not in _TABLES:
            tables = f"A study is written [study.{key}]. The other tables are defaults, {', '.join(_TABLES)}."
            hint = values.suggest(key, ["defaults", "study"], tables)
            raise ProfkitError(f"{path} has an unknown table [{key}].", hint)
        else:
            top_level[key] = value
    return merge(read(top_level), defaults), named


def _parse(path: Path, for_script: bool) -> dict[str, Any]:
    text = _text_of(path)
    if _LONG_KEY.search(text):
        raise ProfkitError(f"{path} has a key of more than {limits.MAX_DEPTH} parts.", "Shorten it.")
    try:
        document = tomllib.loads(text, parse_float=readers.as_typed if for_script else float)
    except RecursionError:
        raise limits.too_deep(str(path)) from None
    except ValueError as error:
        message = f"{path} is not valid TOML: {error}."
        if invisible := _first_invisible(text):
            raise ProfkitError(f"{message} {invisible}", "Delete it, or type a plain space in its place.") from None
        hint = 'Text needs straight quotes, as in precision = ["fp32", "bf16"], and a key stands once.'
        raise ProfkitError(message, hint) from None
    limits.check_size(document, str(path))
    return document


def _text_of(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ProfkitError(f"Cannot read {path}: {error.strerror}.", "Check the path after --config.") from None
    if len(data) > MAX_FILE_BYTES:
        raise ProfkitError(f"{path} is over 1 MB.", "--config takes a short TOML file of options.")
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        cause = "is UTF-16 text" if is_utf16 else f"is not UTF-8 text at line {line}"
        raise ProfkitError(f"{path} {cause}.", "Save it as UTF-8.") from None


def _first_invisible(text: str) -> str | None:
    for number, line in enumerate(text.split("\n"), 1):
        for char in line:
            if not char.isprintable() and char != "\t":
                name = f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip()
                return f"There is an invisible character at line {number}: {name}."
    return None


def _with_typed_booleans(table: dict[str, Any]) -> dict[str, Any]:
    """A script gets the file's `true` as it is spelled there, and not as Python's `True`."""

    def typed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: typed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [str(item).lower() if isinstance(item, bool) else item for item in value]
        return str(value).lower() if isinstance(value, bool) else value

    return {key: typed(value) if values.fold(key) == "arg" else value for key, value in table.items()}


def _beside(path: Path, model: str) -> str:
    """A model file that lies beside the study file is found from any folder."""
    file, _, function = model.rpartition(":")
    return f"{path.parent / file}:{function}" if file.endswith(".py") and (path.parent / file).is_file() else model
