"""What runs on a node, as a Ray actor. Its workers end with it."""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.measure.workers.processes import Launchers, LocalWorker, WorkerFailed


class Node:
    def __init__(self, preload: list[str]) -> None:
        self._scratch = tempfile.TemporaryDirectory(prefix="profkit-", ignore_cleanup_errors=True)
        self._folder = Path(self._scratch.name).resolve()
        self._launchers = Launchers(self._folder, preload)
        self._workers: dict[int, LocalWorker] = {}
        self._numbers = itertools.count()

    def root(self) -> str:
        """Under which shipped files keep their paths."""
        return str(self._folder / "shipped")

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """An error that is raised would count as the node's loss."""
        try:
            return function(*arguments)
        except ProfkitError as error:
            return m.Failed("error", error.message, hint=error.hint)

    def start(
        self, framework: str, env: dict[str, str], plan: Plan, timeout_s: float, lifetime_s: float
    ) -> int | m.Failed:
        number = next(self._numbers)
        log = self._log(number)
        try:
            self._workers[number] = self._launchers.worker(framework, env, plan, timeout_s, log, lifetime_s)
        except WorkerFailed as error:
            return error.failure
        return number

    def ask(self, number: int, request: m.Message) -> tuple[m.Message, dict[str, bytes]]:
        """The answer, and the files that a trace left, by their paths in the config's folder."""
        with (
            tempfile.TemporaryDirectory(dir=self._folder) if isinstance(request, m.Trace) else nullcontext("") as folder
        ):
            if isinstance(request, m.Trace):
                request = structs.replace(request, path=str(Path(folder, Path(request.path).name)))
            try:
                answer = self._workers[number].ask(request, m.Message)
            except WorkerFailed as error:
                return error.failure, {}
            left = filter(Path.is_file, Path(folder).rglob("*")) if folder else []
            return answer, {str(path.relative_to(folder)): path.read_bytes() for path in left}

    def end(self, number: int) -> bytes:
        """Gives the worker's log."""
        self._workers.pop(number).close()
        text = log.read_bytes() if (log := self._log(number)).exists() else b""
        log.unlink(missing_ok=True)
        return text

    def close(self) -> None:
        self._launchers.close()
        self._scratch.cleanup()

    def _log(self, number: int) -> Path:
        return self._folder / f"worker-{number}.log"
