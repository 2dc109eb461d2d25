"""The parent's end of a node and of its workers."""

import math
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.provenance import code_at
from profiler_kit.measure.workers.cluster import bundle
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Answer, HeldTrial, Item, SiteLost
from profiler_kit.storage import logs


class RemoteSite:
    def __init__(
        self,
        node: str,
        actor: Any,
        cores: int,
        scratch: Path,
        get: Callable[[Any], Any],
        pack: Callable[[str], dict[str, bytes]],
    ) -> None:
        """`get` waits for the result of a call, and raises SiteLost."""
        self.node: str | None = node
        self.actor, self.scratch = actor, scratch
        self.reserved_cores: int | None = cores
        self.held: list[HeldTrial] = []
        self._get, self._pack = get, pack
        self._shipped: set[str] = set()
        self.root = ""

    def on_actor(self, method: str, *arguments: Any) -> Any:
        return self._get(getattr(self.actor, method).remote(*arguments))

    def worker(
        self,
        framework: str,
        env: dict[str, str],
        plan: Plan,
        timeout_s: float,
        log: Path | None = None,
        lifetime_s: float = math.inf,
    ) -> "RemoteWorker":
        if isinstance(started := self.on_actor("start", framework, env, plan, timeout_s, lifetime_s), m.Failed):
            raise WorkerFailed(started)
        return RemoteWorker(self, started, log)

    def call(self, function: Callable[..., Item], *arguments: Any) -> Item:
        if isinstance(outcome := self.on_actor("call", function, *arguments), m.Failed):
            raise ProfkitError(f"On node {self.node}: {outcome.message}", outcome.hint)
        return cast(Item, outcome)

    def ship(self, source: Source) -> Source:
        for folder in bundle.folders_of(source):
            if folder not in self._shipped:
                self.call(bundle.unpack, folder, self._pack(folder), Path(self.root))
                self._shipped.add(folder)
        return bundle.moved(source, self.root)


class RemoteWorker:
    def __init__(self, site: RemoteSite, number: int, log: Path | None) -> None:
        self._site, self._number, self._log = site, number, log
        self._open = True
        self.uploads: list[str] = []

    def ask(self, request: m.Message, expected: type[Answer]) -> Answer:
        site = self._site
        if not self._open:
            raise WorkerFailed(m.Failed("crashed", "The worker was lost."))
        if isinstance(request, m.Start | m.Validate | m.Sample | m.Predict):
            request = structs.replace(request, source=site.ship(request.source))
        answer, files = site.on_actor("ask", self._number, request)
        if isinstance(answer, m.Failed):
            answer.message = answer.message.replace(site.root, "")
            answer.traceback = answer.traceback and answer.traceback.replace(site.root, "")
            if answer.missing_file:
                answer.hint = f"Node {site.node} gets code and small settings files. Name its data by absolute path."
            raise WorkerFailed(answer)
        if isinstance(request, m.Trace):
            _keep(files, Path(request.path).parent)
        if isinstance(answer, m.Valid) and (answer.code.file or "").startswith(site.root):
            answer.code = code_at(Path(str(answer.code.file).removeprefix(site.root)))  # Only here is its repository.
        assert isinstance(answer, expected)
        return answer

    def last_output(self) -> None:
        """Only a script's is shown, and no script runs on a node."""

    def close(self) -> None:
        was_open, self._open = self._open, False
        with suppress(SiteLost):
            if was_open and (text := self._site.on_actor("end", self._number)) and self._log:
                logs.append(self._log, text)


def _keep(files: dict[str, bytes], folder: Path) -> None:
    try:
        for name, content in files.items():
            if (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
    except OSError as error:
        raise WorkerFailed(m.Failed("error", f"Cannot write to {folder}: {error.strerror}.")) from None
