"""What a model's builder returns."""

from profiler_kit.core.workload import Workload

__all__ = ["Workload"]
