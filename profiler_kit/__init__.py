"""profkit: where a training step's time goes, and which settings make it faster."""

import importlib
from typing import TYPE_CHECKING, Any

from profiler_kit.core import VERSION

if TYPE_CHECKING:
    from profiler_kit.api import analyze, compare, history, load_run, resume, run, sync
    from profiler_kit.errors import ProfkitError
    from profiler_kit.explanations import Analysis
    from profiler_kit.profiler import Profiler, keras_callback
    from profiler_kit.records import Result, Run
    from profiler_kit.workload import Workload

__version__ = VERSION
__all__ = [
    "Analysis",
    "Profiler",
    "ProfkitError",
    "Result",
    "Run",
    "Workload",
    "__version__",
    "analyze",
    "compare",
    "history",
    "keras_callback",
    "load_run",
    "resume",
    "run",
    "sync",
]

# Loaded on first use, so that `profkit --help` and a user's model file pay only for what they touch.
_HOMES = {
    "Analysis": "explanations",
    "ProfkitError": "errors",
    "Profiler": "profiler",
    "keras_callback": "profiler",
    "Result": "records",
    "Run": "records",
    "Workload": "workload",
    "analyze": "api",
    "compare": "api",
    "load_run": "api",
    "history": "api",
    "resume": "api",
    "run": "api",
    "sync": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
