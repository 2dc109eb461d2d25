"""The error that callers catch."""

from profiler_kit.core.errors import ProfkitError

__all__ = ["ProfkitError"]
