"""Install the guards that keep a trial from changing what is on a server."""

from collections.abc import Callable

from profiler_kit.runtime.sandbox import guards, trackers
from profiler_kit.runtime.sandbox.uploads import clients, native


def protect(refuse: Callable[[str], None], folder: str, mlflow_uri: str, stand_in_port: int | None) -> None:
    """There is no stand-in if the user allows uploads."""
    hint = "Upgrade profkit, or switch the tracker off in the script."
    guards.install(trackers.guards(mlflow_uri), "logging to your tracker", hint, refuse)
    if stand_in_port:
        hint = "Upgrade profkit, or give --allow-uploads if the script uploads nothing."
        guards.install(clients.guards(folder, stand_in_port) | native.guards(folder), "uploading", hint, refuse)
