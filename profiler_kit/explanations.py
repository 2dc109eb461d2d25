"""What `analyze` returns."""

from profiler_kit.core.explanations import Analysis
from profiler_kit.reports.notebook import display

__all__ = ["Analysis"]

Analysis._repr_html_ = display  # type: ignore[attr-defined]
