"""profkit: where a training step's time goes, and which settings make it faster."""

import importlib
from typing import TYPE_CHECKING, Any

from profiler_kit.core import VERSION

if TYPE_CHECKING:
    from profiler_kit.api import (
        analyze,
        compare,
        history,
        list_runs,
        load_run,
        memory,
        resume,
        run,
        sync,
        tune,
        ui,
        watch,
    )
    from profiler_kit.core.errors import ProfkitError
    from profiler_kit.core.explanations import Analysis
    from profiler_kit.core.result import Result, Run
    from profiler_kit.core.workload import Workload
    from profiler_kit.profiler import Profiler, keras_callback

__version__ = VERSION

__all__ = [
    "Analysis", "Profiler", "ProfkitError", "Result", "Run", "Workload", "__version__", "analyze", "compare", "history",
    "keras_callback", "list_runs", "load_run", "memory", "resume", "run", "sync", "tune", "ui", "watch",
]  # fmt: skip

# Loaded on first use, so that `profkit --help` and a user's model file pay only for what they touch.
_OUTSIDE_THE_API = {
    "Analysis": "core.explanations",
    "ProfkitError": "core.errors",
    "Profiler": "profiler",
    "keras_callback": "profiler",
    "Result": "core.result",
    "Run": "core.result",
    "Workload": "core.workload",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_OUTSIDE_THE_API.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
