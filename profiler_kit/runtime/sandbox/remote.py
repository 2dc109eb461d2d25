"""Install the guards that keep a trial from changing what is on a server."""

from collections.abc import Callable

from profiler_kit.runtime.sandbox import guards, trackers


def protect(refuse: Callable[[str], None], mlflow_uri: str) -> None:
    guards.install(trackers.guards(mlflow_uri), "logging a trial to your tracker", refuse)
