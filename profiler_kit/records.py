"""What `run`, `watch` and `load_run` return."""

from profiler_kit.core.result import Result, Run
from profiler_kit.reports.notebook import display

__all__ = ["Result", "Run"]

# Given here, because the core knows nothing of reports.
Run._repr_html_ = display  # type: ignore[attr-defined]
