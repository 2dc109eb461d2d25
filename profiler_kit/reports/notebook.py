"""Show the HTML report in a notebook."""

import html

from profiler_kit.core.explanations import Analysis
from profiler_kit.core.result import Run


def register() -> None:
    """Make a notebook draw a `Run` or an `Analysis` as its report. The core, which defines them, imports no reports."""
    Run._repr_html_ = Analysis._repr_html_ = display  # type: ignore[attr-defined]


def display(subject: Run | Analysis) -> str:
    """The report in an iframe, so that a notebook's styles and the report's stay apart."""
    from profiler_kit.reports.page import content, render  # Slow to import, and most programs never need it.

    style, page = "width:100%;height:720px;border:0", render(content.page_of(subject))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
