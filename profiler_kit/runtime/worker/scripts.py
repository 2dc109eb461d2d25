"""A worker whose trial is a script. It starts the script's ranks in a sandbox, and passes requests on to them."""

import ctypes
import os
import shutil
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib import machinery
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import messages as m, ranks, starting
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import ProfkitError, ending
from profiler_kit.core.measurement import Code
from profiler_kit.core.provenance import code_at
from profiler_kit.runtime.sandbox import kernel
from profiler_kit.runtime.sandbox.sandbox import Sandbox, can_supervise
from profiler_kit.runtime.worker.group import Group, RankFailed

_PR_SET_CHILD_SUBREAPER = 36
EXIT_WAIT_S = 30


def validate(source: Source, config: Config, plan: Plan) -> Code:
    if not (plan.allow_writes or (kernel.landlock_version() and can_supervise())):
        raise ProfkitError(
            "A trial starts your script many times, and this machine cannot keep it from changing your files: that "
            "takes Linux 5.14 or later with Landlock and seccomp.",
            "With --allow-writes, the writes of Python and torch are still redirected, and only others go through.",
        )
    if config.script == "file":
        path = Path(source.cwd or "", source.target)
        return code_at(path / "__main__.py" if path.is_dir() else path)
    paths: Any = [source.cwd, *source.paths, *sys.path]
    for part in (*source.target.split("."), "__main__"):  # Without importing a package, which would run its code.
        if paths is None:
            break
        if not (spec := machinery.PathFinder.find_spec(part, list(paths))):
            return Code()  # An editable install may know it. If not, Python says so.
        paths = spec.submodule_search_locations
    return code_at(Path(str(spec and spec.origin)))


def watch_for(request: m.Start | m.Sample) -> m.Watch:
    watch = m.Watch(request.config, request.plan, source=request.source)
    if isinstance(request, m.Sample):
        return structs.replace(watch, rounded_to=request.rounded_to)
    plan = structs.replace(request.plan, warmup=request.warmup)
    return structs.replace(
        watch, plan=plan, least_warmup=request.least_warmup, supervises_reads=request.supervises_reads
    )


class ScriptGroup(Group):
    def __init__(self, request: m.Watch, send: Callable[[m.Message], object]) -> None:
        source, config = request.source, request.config
        assert source
        if sys.platform == "linux":
            # A process whose parent has ended comes to us, and so ends with this worker.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.chdir(source.cwd or ".")
        os.environ.setdefault("PYTHONHASHSEED", str(config.seed or 0))
        os.environ["PYTHONUNBUFFERED"] = "1"
        if source.paths:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*source.paths, os.environ.get("PYTHONPATH")]))
        self._sandbox, self._send = (
            Sandbox(source.arguments, request.plan, supervises_reads=request.supervises_reads),
            send,
        )
        self._channels, self._processes = [], list[subprocess.Popen[bytes]]()
        module = config.script == "module"
        shared = self._torchrun(config.ranks) if source.torchrun else {}
        for rank in range(config.ranks):
            ours, theirs = socket.socketpair()
            m.send(ours, request)
            given = {"descriptor": theirs.fileno(), **self._sandbox.for_python}
            env = starting.environment(source.target, structs.replace(config, env={}), module=module, **given)
            own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) if shared else {}
            with theirs:
                process = subprocess.Popen(
                    starting.command(source.target, source.arguments, module=module),
                    env=shared | env | own,
                    pass_fds=[theirs.fileno()],
                    preexec_fn=self._sandbox.for_a_rank(),
                )
            self._channels.append(ours)
            self._processes.append(process)

    def _torchrun(self, count: int) -> dict[str, str]:
        """Its variables and its store, which here listens on loopback only."""
        from torch.distributed import TCPStore

        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        self._store = TCPStore(
            "127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        os.environ |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count))
        os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
        os.environ |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "profkit"}
        os.environ |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0", "ROLE_NAME": "default"}
        defaults = dict.fromkeys(
            ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0"
        )
        return defaults | ({"OMP_NUM_THREADS": "1"} if count > 1 else {"RANK": "0"})

    def answer(self, request: m.Message) -> m.Message:
        if isinstance(request, m.Trace):
            return self._trace(request)
        busy_s, answer = self._sandbox.busy_s, super().answer(request)
        if isinstance(answer, m.Timed):
            answer.sandbox_s = self._sandbox.busy_s - busy_s
            answer.needs_reads_supervised = self._sandbox.has_redirected_a_read
        return answer

    def _trace(self, request: m.Trace) -> m.Message:
        own = str(self._sandbox.folder / os.path.basename(request.path))
        traced = super().answer(structs.replace(request, path=own))
        target = Path(request.path)
        for rank in range(len(self._channels)):
            if os.path.exists(file := ranks.rank_path(own, rank)):
                shutil.copyfile(file, ranks.rank_path(str(target), rank))
        if isinstance(traced, m.Traced) and traced.native_file:
            (target.parent / traced.native_file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._sandbox.folder / traced.native_file, target.parent / traced.native_file)
        return traced

    def next_answer(self) -> m.Message:
        try:
            return super().next_answer()
        except RankFailed as error:
            error.failure.hint = self._sandbox.lack_of_room() or error.failure.hint
            raise
        finally:
            if self._sandbox.refusal.exists():  # The cause of whatever else went wrong.
                raise RankFailed(m.Failed("error", self._sandbox.refusal.read_text().partition("\n")[0]))

    def _failure(self, rank: int, failure: m.Failed) -> m.Failed:
        if failure.ended_after is not None and (code := self._exit_code(rank)):
            failure = m.Failed("crashed", f"The script {ending(code)}.")
        return failure if len(self._channels) == 1 else super()._failure(rank, failure)

    def _death(self, rank: int | None) -> RankFailed:
        who = "The script" if len(self._channels) == 1 else f"Rank {rank}"
        return RankFailed(m.Failed("crashed", f"{who} {ending(self._exit_code(rank or 0))}."))

    def _exit_code(self, rank: int) -> int:
        with suppress(subprocess.TimeoutExpired):
            return self._processes[rank].wait(EXIT_WAIT_S)
        return 0
