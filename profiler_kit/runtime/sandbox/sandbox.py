"""Prepare a trial's folders and environment in its worker, and confine each rank as it starts."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from threading import Thread
from typing import Any

from profiler_kit.core.config import Plan
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.paths import SCRATCH_VARIABLE, SHARED_FOLDER
from profiler_kit.runtime.sandbox import kernel, syscalls
from profiler_kit.runtime.sandbox.caches import caches
from profiler_kit.runtime.sandbox.copies import SHARED_MEMORY, Copies
from profiler_kit.runtime.sandbox.supervisor import Supervisor
from profiler_kit.runtime.sandbox.trackers import QUIET_TRACKERS
from profiler_kit.runtime.sandbox.uploads import commands
from profiler_kit.runtime.sandbox.uploads.stand_in import StandIn

FULL_BYTES = 1 << 20


def trial_folders(pid: int) -> tuple[Path, Path]:
    """They hold all that a worker's script writes, on disk and in shared memory, and go when the worker does."""
    scratch = Path(os.environ[SCRATCH_VARIABLE]).resolve()
    memory = SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else "/tmp"
    return scratch / f"trial-{pid}", Path(memory, f"{scratch.name}-{pid}").resolve()


def can_supervise() -> bool:
    """Whether another program's write goes to a copy on this machine. It is tried once in a run."""
    if (passed := Path(os.environ[SCRATCH_VARIABLE], "can-supervise")).exists():
        return True
    if not syscalls.IS_KNOWN:
        return False
    with tempfile.TemporaryDirectory(dir=os.environ[SCRATCH_VARIABLE]) as folder:
        folder = os.path.realpath(folder)
        files, path = Copies(f"{folder}/trial", f"{folder}/memory", [], {}), f"{folder}/written"
        try:
            command = ["/bin/sh", "-c", ': >"$0"', path]
            subprocess.run(command, preexec_fn=Supervisor(files).attach, stderr=subprocess.DEVNULL)
        except (OSError, subprocess.SubprocessError):
            return False
        if os.path.exists(files.copy_of(path)):
            passed.touch()
    return passed.exists()


class Sandbox:
    """One trial's view of the files, which its ranks share."""

    def __init__(self, arguments: list[str], plan: Plan, *, supervises_reads: bool) -> None:
        self.folder, memory = trial_folders(os.getpid())
        (self.folder / "tmp").mkdir(parents=True)
        memory.mkdir(mode=0o700)
        # A socket's path may have about 100 bytes, and a loader's workers make theirs in this folder.
        (temporary := memory / "tmp").symlink_to(self.folder / "tmp")
        (shared := self.folder.parent / SHARED_FOLDER).mkdir(exist_ok=True)
        named = [os.path.realpath(each.rpartition("=")[2]) for each in (".", *arguments) if each.rpartition("=")[2]]
        found = caches(shared, named)
        writable = [str(shared), *(each for each in found if Path(each).is_relative_to(self.folder.parent))]
        places: dict[str, Any] = {"folder": str(self.folder), "shm": str(memory), "writable": writable}
        places |= {"caches": found}
        self._files, self._supervised = Copies(**places), can_supervise()
        self._landlock_allows = None if plan.allow_writes else [str(self.folder), str(memory), *writable]
        self._supervisors: list[Supervisor] = []
        self._supervises_reads = supervises_reads
        self.refusal = self.folder / "refusal"
        """A Python whose guards cannot be installed writes the cause here."""

        self.for_python: dict[str, Any] = {
            "redirect": {"places": places, "supervised": self._supervised, "reads_too": supervises_reads},
            "refusal": str(self.refusal),
            "remote": self._replace_servers(shared, plan),
        }
        os.environ["TMPDIR"] = str(temporary)

    def _replace_servers(self, shared: Path, plan: Plan) -> dict[str, Any]:
        mlflow_uri, port = f"sqlite:///{shared}/mlflow.db", None
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
            os.environ.pop(name, None)
        os.environ |= {"MLFLOW_TRACKING_URI": mlflow_uri} | QUIET_TRACKERS
        if not plan.allow_uploads:
            port = (stand_in := StandIn(self.folder)).port
            Thread(target=stand_in.serve_forever, args=[None], daemon=True).start()
            os.environ["PATH"] = commands.wrap(self.folder)
        return {"folder": str(self.folder), "mlflow_uri": mlflow_uri, "stand_in_port": port}

    def replace_files(self, files: dict[str, bytes]) -> None:
        """Have the trial read this content in their place."""
        if files and not (self._supervised and self._supervises_reads):  # Python reads its main file in C.
            raise CannotEdit("this machine cannot show a trial another copy of its files")
        for path, content in files.items():
            if self._files.is_writable(path):
                raise CannotEdit(f"{path} is a scratch file")
            Path(self._files.for_writing(path, makes=False)).write_bytes(content)

    @property
    def busy_s(self) -> float:
        """How long a rank's calls have waited for answers, at least."""
        return max((each.busy_s for each in self._supervisors), default=0.0)

    @property
    def has_redirected_a_read(self) -> bool:
        return any(each.answers.has_redirected_a_read for each in self._supervisors)

    def lack_of_room(self) -> str | None:
        """Say whether a trial's folder is full, which may show as any error, or as SIGBUS."""
        folder, memory = trial_folders(os.getpid())
        if shutil.disk_usage(folder).free < FULL_BYTES:
            return f"A trial writes to {folder.parents[1]}, which is full. Make room there, or set TMPDIR."
        if shutil.disk_usage(memory).free < FULL_BYTES:
            return f"{memory.parent} is full. In Docker, raise --shm-size."
        return None

    def for_a_rank(self) -> Callable[[], None]:
        """What its process calls before it starts the script."""
        if self._supervised:
            self._supervisors.append(Supervisor(self._files, sees_reads=self._supervises_reads))

        def confine() -> None:
            if self._landlock_allows:
                kernel.allow_writes_only_in(self._landlock_allows, ["/dev", "/proc", "/proc/self/fd/1"])
            if self._supervised:
                self._supervisors[-1].attach()

        return confine
