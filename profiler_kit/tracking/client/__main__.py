"""Requests come on stdin, where no process list shows their credentials. Their answers go to stdout."""

# ruff: noqa: E402
import gc

# Before MLflow's import, of which collections at the usual rate take a sixth.
gc.set_threshold(100_000)

import os
import re
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mlflow.exceptions import MlflowException

from profiler_kit.core import wire
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.service_messages import Tracked, TrackingRequest
from profiler_kit.tracking.client import download, upload
from profiler_kit.tracking.client.connection import ForeignStore, check

PAUSES_S = (0.5, 1.0, 2.0)
"""Before each new attempt. They start over whenever an upload has got further."""

ACTIONS: dict[str, Callable[..., Any]] = {
    "check": check,
    "upload": upload.upload,
    "save_view": upload.save_view,
    "entries": download.entries,
    "sightings": download.sightings,
    "fetch": download.fetch,
}


def answer(request: TrackingRequest) -> Tracked:
    """Every action is safe to repeat whole, which single requests are not: a repeated create makes two runs."""
    pauses = list(PAUSES_S)
    while True:
        before = upload.Uploader.progress
        try:
            return Tracked(ACTIONS[request.action](**request.arguments))
        except ProfkitError as error:
            return Tracked(error=str(error), foreign_store=isinstance(error, ForeignStore))
        except Exception as error:
            reason, passing = explain(error)
            if upload.Uploader.progress > before:
                pauses = list(PAUSES_S)
            if not (pauses and passing):
                return Tracked(error=reason, store_failed=True)
            time.sleep(pauses.pop(0))


def explain(error: Exception) -> tuple[str, bool]:
    """In a sentence, and whether it may pass."""
    text = str(error).strip() or type(error).__name__
    code = error.error_code if isinstance(error, MlflowException) else ""
    status = re.search(r"(?:too many|error code) (\d{3})|^(\d{3}) \w+ Error", text)
    number = status and (status[1] or status[2])
    if code == "UNAUTHENTICATED" or number == "401":
        return "The server refused the login. Check MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD.", False
    if code == "PERMISSION_DENIED" or number == "403":
        return "The server denied permission. Check this user's rights, and the host name that it expects.", False
    if number:
        return f"The server answered with status {number}.", number in ("408", "429") or number >= "500"
    if text.endswith("Response: {}"):
        return "The server answered with an error and no reason, as a proxy's rate limit does.", True
    if re.search("timed out|timeout", text, re.IGNORECASE):
        return "The server does not answer.", False
    if re.search("Connection (refused|aborted|reset)|NewConnectionError|NameResolutionError|RemoteDisconnected", text):
        return "The server cannot be reached.", True
    return text.partition("\n")[0], "database is locked" in text or code in (
        "INTERNAL_ERROR",
        "TEMPORARILY_UNAVAILABLE",
    )


with os.fdopen(os.dup(1), "wb") as answers, suppress(EOFError):
    os.dup2(2, 1)
    while isinstance(request := wire.decode(sys.stdin.buffer.read), TrackingRequest):
        answers.write(wire.encode(answer(request)))
        answers.flush()
os._exit(0)
