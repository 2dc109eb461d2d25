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
from threading import Thread
from typing import Any

import wrapt
from msgspec import structs

from profiler_kit.core import messages as m, ranks, starting
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import ProfkitError, ending
from profiler_kit.core.measurement import Code
from profiler_kit.core.provenance import code_at
from profiler_kit.runtime.sandbox import kernel
from profiler_kit.runtime.sandbox.trackers import QUIET_TRACKERS
from profiler_kit.runtime.sandbox.uploads import commands
from profiler_kit.runtime.sandbox.uploads.stand_in import StandIn
from profiler_kit.runtime.worker.group import Group, RankFailed

_PR_SET_CHILD_SUBREAPER = 36
EXIT_WAIT_S = 30


def trial_folder(pid: int) -> Path:
    """It holds all that a worker's script writes, and goes when the worker does."""
    return Path(os.environ[m.SCRATCH_VARIABLE], f"trial-{pid}").resolve()


def validate(source: Source, config: Config, plan: Plan) -> Code:
    if not (kernel.landlock_version() or plan.allow_writes):
        raise ProfkitError(
            "A trial starts your script many times, and this machine cannot keep it from changing your files: that "
            "takes Linux 5.13 or later with Landlock.",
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
    return structs.replace(watch, plan=plan, least_warmup=request.least_warmup)


class Sandbox:
    """This worker's view of the files, which the script's ranks share."""

    def __init__(self, source: Source, config: Config, plan: Plan) -> None:
        self.folder, self._plan = trial_folder(os.getpid()), plan
        (temporary := self.folder / "tmp").mkdir(parents=True)
        self.real_root = Path("/")
        cwd = os.path.realpath(source.cwd or ".")
        covered = []
        if sys.platform == "linux":
            # A process whose parent has ended comes to us, and so ends with this worker.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
            self.real_root = Path(f"/proc/self/fd/{os.open('/', os.O_PATH)}")
            covered = kernel.overlay([cwd, *filter(None, [source.off_limits])], self.folder)
        os.chdir(cwd)  # Only now does this lead into the overlay.
        shared = Path(os.environ[m.SCRATCH_VARIABLE], m.SHARED_FOLDER).resolve()
        shared.mkdir(exist_ok=True)
        self._writable = [*covered, str(shared), *_caches(shared)]
        self.mlflow_uri = f"sqlite:///{shared}/mlflow.db"
        for name in ("MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID"):
            os.environ.pop(name, None)
        os.environ.setdefault("PYTHONHASHSEED", str(config.seed or 0))
        os.environ |= {"TMPDIR": str(temporary), "PYTHONUNBUFFERED": "1", "MLFLOW_TRACKING_URI": self.mlflow_uri}
        os.environ |= QUIET_TRACKERS
        if source.paths:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*source.paths, os.environ.get("PYTHONPATH")]))

    def redirect(self) -> dict[str, Any]:
        return {"folder": str(self.folder), "writable": self._writable}

    def remote(self, stand_in: StandIn | None) -> dict[str, Any]:
        return {"folder": str(self.folder), "mlflow_uri": self.mlflow_uri, "stand_in_port": stand_in and stand_in.port}

    def restrict(self) -> None:
        if not self._plan.allow_writes:
            kernel.allow_writes_only_in(["/dev", "/proc", "/proc/self/fd/1", str(self.folder), *self._writable])


def _caches(scratch: Path) -> list[str]:
    """Downloads and compiled code are kept, or each trial would fetch and compile them again."""
    env, home = os.environ, os.path.expanduser("~")
    cache = env.get("XDG_CACHE_HOME", f"{home}/.cache")
    folders = [env[name] for name in ("TORCHINDUCTOR_CACHE_DIR", "HF_HUB_CACHE", "HF_DATASETS_CACHE") if name in env]
    for name, default, parts in (
        ("HF_HOME", f"{cache}/huggingface", ("hub", "datasets", "modules", "xet")),
        ("TORCH_HOME", f"{cache}/torch", ("hub",)),
        ("TORCH_EXTENSIONS_DIR", f"{cache}/torch_extensions", ("",)),
        ("TRITON_CACHE_DIR", f"{home}/.triton/cache", ("",)),
        ("CUDA_CACHE_PATH", f"{home}/.nv/ComputeCache", ("",)),
    ):
        if not os.path.isdir(root := env.get(name, default)):  # We make no folder of the user's.
            root = env[name] = str(scratch / name)
        folders += [os.path.join(root, part) for part in parts]
    for folder in folders:
        with suppress(OSError):  # Landlock can allow only what exists.
            os.makedirs(folder, exist_ok=True)
    return [os.path.realpath(folder) for folder in folders]


class ScriptGroup(Group):
    def __init__(self, request: m.Watch, send: Callable[[m.Message], object]) -> None:
        source, config = request.source, request.config
        assert source
        self._sandbox, self._send = Sandbox(source, config, request.plan), send
        self._refusal = self._sandbox.folder / "refusal"
        self._channels, self._processes = [], list[subprocess.Popen[bytes]]()
        module = config.script == "module"
        shared = self._torchrun(config.ranks) if source.torchrun else {}
        stand_in = None
        if not request.plan.allow_uploads:
            stand_in = StandIn(self._sandbox.folder)
            os.environ["PATH"] = commands.wrap(self._sandbox.folder)
        for rank in range(config.ranks):
            ours, theirs = socket.socketpair()
            m.send(ours, request)
            given = {"descriptor": theirs.fileno(), "redirect": self._sandbox.redirect()}
            given |= {"remote": self._sandbox.remote(stand_in), "refusal": str(self._refusal)}
            given["wrapt"] = str(Path(wrapt.__file__).parents[1])
            env = starting.environment(source.target, structs.replace(config, env={}), module=module, **given)
            own = dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) if shared else {}
            with theirs:
                process = subprocess.Popen(
                    starting.command(source.target, source.arguments, module=module),
                    env=shared | env | own,
                    pass_fds=[theirs.fileno()],
                    preexec_fn=self._sandbox.restrict,
                )
            self._channels.append(ours)
            self._processes.append(process)
        if stand_in:  # Only now, since a fork with `preexec_fn` is not safe beside a thread.
            Thread(target=stand_in.serve_forever, args=[None], daemon=True).start()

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
        if not isinstance(request, m.Trace):
            return super().answer(request)
        own = str(self._sandbox.folder / os.path.basename(request.path))
        traced = super().answer(structs.replace(request, path=own))
        target = self._sandbox.real_root / os.path.abspath(request.path).lstrip("/")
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
        finally:
            if self._refusal.exists():  # The cause of whatever else went wrong.
                raise RankFailed(m.Failed("error", self._refusal.read_text().partition("\n")[0]))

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
