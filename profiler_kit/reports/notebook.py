"""Show the HTML report in a notebook."""

import html

from profiler_kit.core.explanations import Analysis
from profiler_kit.core.result import Run


def display(subject: Run | Analysis) -> str:
    """In a frame, so that a notebook's styles and the report's stay apart."""
    from profiler_kit.reports.page import content, render  # Slow to import, and most programs never need it.

    style, page = "width:100%;height:720px;border:0", render(content.page_of(subject))
    return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(page)}"></iframe>'
