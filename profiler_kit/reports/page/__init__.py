"""The HTML report: one file that needs nothing else. `content` says what is in it, and this draws it."""

from functools import cache
from typing import Any

import jinja2

from profiler_kit.reports import text
from profiler_kit.reports.page.figures import Page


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
        "figure": text.figure,
        "percent": text.percent,
        "css": lambda share: f"{100 * min(1.0, max(0.0, share)):.2f}%",
    }
    return environment.get_template("page.html")


def render(page: Page) -> str:
    return _template().render(page=page) + "\n"
