"""The HTML report: one file that needs nothing else. `content` says what is in it, and this draws it."""

import re
from functools import cache
from typing import Any

import jinja2

from profiler_kit.reports import text
from profiler_kit.reports.page.figures import Page

_COMPOUND = re.compile(r"((?<!\S)(?=\S{12}|\S+-)\S+)")
_JOINT = re.compile(r"(?<=[_/=:.<(,])(?=[A-Za-z])|(?<=\dx)(?=\d)|(?<=[a-z]{2})(?=[A-Z][a-z])")


def _words(words: str) -> list[str | list[str]]:
    """The text, with each long name, path or shape as the list of its parts, between which a line may break."""
    pieces = enumerate(_COMPOUND.split(text.printable(words)))
    return [_JOINT.split(piece) if at % 2 else piece for at, piece in pieces]


def _quoted(words: str) -> list[str]:
    """Prose and code by turns. Messages put code within backticks."""
    return re.split(r"`([^`\n]+)`", words)


@cache
def _template() -> jinja2.Template:
    def clean(value: Any) -> Any:
        return text.printable(value) if type(value) is str else value

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=clean,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "kind": lambda part: type(part).__name__,
        "words": _words,
        "quoted": _quoted,
        "figure": text.figure,
        "percent": text.percent,
        "css": lambda share: f"{100 * min(1.0, max(0.0, share)):.2f}%",
    }
    return environment.get_template("page.html")


def render(page: Page) -> str:
    return _template().render(page=page) + "\n"
