"""Start MLflow's and TensorBoard's web interfaces on loopback, and stop them."""

import atexit
import ctypes
import http.client
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import IO, Self
from urllib.parse import quote

from sqlalchemy import make_url

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Run
from profiler_kit.core.secrets import hide_text
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow
from profiler_kit.tracking.tensorboard import PROFILE_SESSION, write_events

HOST = "127.0.0.1"
START_TIMEOUT_S = 180

log = logging.getLogger(__name__)


@dataclass
class Server:
    name: str
    port: int
    process: subprocess.Popen[bytes]
    output: IO[bytes]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def check(self) -> None:
        if self.process.poll() is not None:
            self.output.seek(0)
            last = self.output.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ProfkitError(f"{self.name} stopped: {hide_text(last)}", "`profkit doctor` checks the installation.")

    def wait_until_up(self, path: str) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while time.monotonic() < deadline:
            self.check()
            with suppress(OSError), closing(http.client.HTTPConnection(HOST, self.port, timeout=5)) as connection:
                connection.request("GET", path)
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.2)
        raise ProfkitError(f"{self.name} did not answer within {START_TIMEOUT_S} s.")


@dataclass
class Viewers:
    links: dict[str, str]
    """Pages that show the run, by name."""

    _servers: list[Server] = field(repr=False)
    _running: ExitStack = field(repr=False)

    def close(self) -> None:
        self._running.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self) -> None:
        """Until Ctrl-C, or until the last server fails."""
        while True:
            time.sleep(1)
            for server in list(self._servers):
                try:
                    server.check()
                except ProfkitError as error:
                    self._servers.remove(server)
                    if not self._servers:
                        raise
                    log.warning("%s", error)


def start_viewers(run: Run, uri: str | None) -> Viewers:
    """One viewer's failure leaves the other running."""
    folder, servers, failures = store.folder_of(run), list[Server](), list[ProfkitError]()
    links: dict[str, str] = {}
    with suppress(OSError, store.InUse), store.claimed(folder):
        write_events(run)  # Those of an earlier release have other columns.
    with ExitStack() as stack:
        # This run alone: HParams takes its columns from the first run that it finds.
        command = [f"{__package__}.tensorboard_server", "--logdir", str(folder), "--load_fast=false"]
        command.append(f"--window_title={run.name or run.id}")
        board = stack.enter_context(_serving("TensorBoard", command, dict(os.environ)))
        try:
            if base := _store_of(run, uri):
                with mlflow.Tracker(base) as tracker:  # A server of ours would migrate a database of another version.
                    if (problem := tracker.problem(None)) and problem.foreign_store:
                        raise problem
                    view = None if problem and problem.store_failed else tracker.table_view(run)
                if not mlflow.is_server(base):
                    servers.append(_start_mlflow(base, stack))
                    base = servers[0].url
                links["MLflow, all runs"] = mlflow.table_link(run, base, view)
                links |= mlflow.run_links(run, base)
        except ProfkitError as error:
            failures.append(error)
        try:
            board.wait_until_up("/")
            servers.append(board)
            if traced := next((result for result in run.results if result.trace), None):
                session = quote(f"{traced.folder}/{PROFILE_SESSION}")
                links["TensorBoard, timeline"] = f"{board.url}/?run={session}&tag=trace_viewer@#profile"
            links["TensorBoard, configs side by side"] = f"{board.url}/#hparams"
        except ProfkitError as error:
            failures.append(error)
        last = None if links else failures.pop()
        for failure in failures:
            log.warning("%s", failure)
        if last:
            raise last
        viewers = Viewers(links, servers, stack.pop_all())
    atexit.register(viewers.close)
    return viewers


def _start_mlflow(uri: str, stack: ExitStack) -> Server:
    # MLflow's defaults start 16 processes and take gigabytes.
    env = mlflow.environment() | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_BACKEND_STORE_URI": uri}
    server = stack.enter_context(_serving("MLflow", ["mlflow", "server", "--workers", "1"], env))
    server.wait_until_up("/health")
    return server


def _store_of(run: Run, given: str | None) -> str | None:
    """Where this run was logged, unless the user says otherwise. None if there is no store to show."""
    if mlflow.chosen_uri(given):
        return mlflow.tracking_uri(given)
    for uri in (mlflow.uri_of(run) or "", mlflow.tracking_uri(None)):
        if mlflow.is_server(uri) or (uri.startswith("sqlite:///") and os.path.isfile(make_url(uri).database or "")):
            return uri
    return None


@contextmanager
def _serving(name: str, module: list[str], env: dict[str, str]) -> Iterator[Server]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", *module, "--host", HOST, "--port", str(port)],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
            preexec_fn=_end_with_parent,
        )
        try:
            yield Server(name, port, process, output)
        finally:
            for signal_ in (signal.SIGTERM, signal.SIGKILL):
                with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal_)
                    process.wait(5)


def _end_with_parent() -> None:
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGTERM)
