"""The HTML report: one file that needs nothing else. `content` says what is in it, and this draws it."""

import re
from functools import cache
from itertools import pairwise
from typing import Any

import jinja2

from profiler_kit.reports import text
from profiler_kit.reports.page.figures import Page

_JOINT = re.compile(r"(?<=[_/=:.<(,])(?=[A-Za-z])|(?<=\dx)(?=\d)|(?<=[a-z]{2})(?=[A-Z][a-z])")


def _pieces(words: str) -> list[str]:
    """The text, cut between the parts of each long name, path or shape, where a line may break."""
    words = text.printable(words)
    cuts = [joint.start() for long in re.finditer(r"\S{13,}", words) for joint in _JOINT.finditer(words, *long.span())]
    return [words[start:end] for start, end in pairwise([0, *cuts, len(words)])]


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
        "pieces": _pieces,
        "figure": text.figure,
        "percent": text.percent,
        "css": lambda share: f"{100 * min(1.0, max(0.0, share)):.2f}%",
    }
    return environment.get_template("page.html")


def render(page: Page) -> str:
    return _template().render(page=page) + "\n"
