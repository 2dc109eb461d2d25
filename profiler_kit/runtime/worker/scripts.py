"""A worker whose trial is a script. It starts the command in a sandbox, and passes requests on to its ranks."""

import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib import machinery
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.core import launch_env, messages as m, ranks, wire
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.edits import CannotEdit, Edits, new_arguments, new_files
from profiler_kit.core.errors import ProfkitError, Unsupported, ending
from profiler_kit.core.measurement import Code
from profiler_kit.core.provenance import code_at
from profiler_kit.runtime.sandbox import kernel
from profiler_kit.runtime.sandbox.sandbox import Sandbox, can_supervise
from profiler_kit.runtime.worker.group import POLL_S, ExitCode, Group, RankFailed
from profiler_kit.runtime.worker.isolation import check_main_file
from profiler_kit.runtime.worker.torchrun import start_ranks

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
JOIN_WAIT_S = 60
"""From the first rank's first step to the last rank's."""


def validate(source: Source, config: Config, plan: Plan) -> Code:
    if not (plan.allow_writes or (kernel.landlock_version() and can_supervise())):
        raise ProfkitError(
            "A trial starts your script many times, and this machine cannot keep it from changing your files: that "
            "takes Linux 5.14 or later with Landlock and seccomp.",
            "With --allow-writes, the writes of Python and torch are still redirected, and only others go through.",
        )
    if config.script == "command":
        return code_at(Path(source.trained_in)) if source.trained_in else Code()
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
        return structs.replace(watch, sampling=request.sampling)
    plan = structs.replace(request.plan, warmup=request.warmup)
    return structs.replace(
        watch,
        plan=plan,
        least_warmup=request.least_warmup,
        supervises_reads=request.supervises_reads,
        forward_bounds=request.forward_bounds,
    )


class ScriptGroup(Group):
    def __init__(self, request: m.Watch, send: Callable[[m.Message], object]) -> None:
        super().__init__(request, send)
        source, config = request.source, request.config
        assert source and config.script
        self._source, self._is_command = source, config.script == "command"
        self._first: m.Joined | None = None
        self._joined_at = self._checked_at = time.monotonic()
        self._errors: list[m.Failed] = []
        self._held: list[socket.socket] = []
        self._final: m.Watch | None = None
        """What lets a held process go on, once the parent has sent it."""

        self._no_step = m.NoStep(launch_env.NO_FRAMEWORK, 0)
        # A process whose parent has ended comes to us, and so ends with this worker.
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)
        os.chdir(source.cwd or ".")
        os.environ.setdefault("PYTHONHASHSEED", str(config.seed or 0))
        os.environ["PYTHONUNBUFFERED"] = "1"
        if source.paths:
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*source.paths, os.environ.get("PYTHONPATH")]))
        self._sandbox = Sandbox(source.arguments, request.plan, supervises_reads=request.supervises_reads)
        given = {"seed": config.seed or 0, **self._sandbox.for_python}
        env = launch_env.environment(structs.replace(config, env={}), request.plan, self._inbox.address, **given)
        edits = source.edits or Edits()
        try:
            self._sandbox.replace_files(new_files(edits))
        except CannotEdit as error:
            raise Unsupported(f"The patched copy cannot be made: {error}.") from None
        command = launch_env.command(config.script, source.target, new_arguments(source.arguments, edits.arguments))
        if source.torchrun:
            env = ({"OMP_NUM_THREADS": "1"} if config.ranks > 1 else {}) | env
            self._started = start_ranks(config.ranks, lambda own: self._start(command, env | own))
        else:
            self._started = [self._start(command, env)]
        self._size = len(self._started)
        self._inbox.start()

    def _start(self, command: list[str], env: dict[str, str]) -> ExitCode:
        confine = self._sandbox.for_a_rank()

        def prepare() -> None:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            confine()

        try:
            return subprocess.Popen(command, env=env, preexec_fn=prepare).poll
        except OSError as error:
            raise launch_env.cannot_start(command[0], error) from None

    def hold(self) -> m.Held:
        """Wait until a process has come to its first step."""
        while not self._held:
            if received := self._inbox.get(POLL_S):
                self._take(*received)
            else:
                self._check_start()
            if self._ranks:
                raise Unsupported("It took a step without waiting.")
        return m.Held()

    def go_on(self, final: m.Watch) -> m.Message:
        self._final = final
        self._let_go()
        return self.next_answer()

    def _let_go(self) -> None:
        while self._final and self._held:
            with suppress(OSError):  # Its end shows in the next answer.
                wire.send(self._held.pop(), self._final)

    def _take(self, channel: socket.socket, message: m.Message | None) -> None:
        if not isinstance(message, m.Held):
            return super()._take(channel, message)
        self._held.append(channel)
        self._let_go()

    def _join(self, channel: socket.socket, joined: m.Joined) -> None:
        check_main_file(self._source, joined.file)
        first = self._first = self._first or joined
        if joined.rank in self._unread or joined.world_size != first.world_size:
            hint = "Leave out --ranks if the command starts its own." if self._source.torchrun else "Give just one."
            raise RankFailed(
                m.Failed("error", "It runs several trainings at once, in no one process group.", hint=hint)
            )
        self._size, self._joined_at = joined.world_size, time.monotonic()
        super()._join(channel, joined)

    def _hear(self, message: m.Message) -> None:
        """A helper's failure is the trial's only if the command then ends without a step."""
        if isinstance(message, m.NoStep):
            self._no_step = max(self._no_step, message, key=lambda each: (each.progress, each.only_ran_models))
        elif isinstance(message, m.Failed) and not message.only_ran_models:
            self._errors.append(message)
        elif isinstance(message, m.Failed) and not self._ranks:
            raise RankFailed(message)

    def _check_start(self) -> None:
        ended = {rank: code for rank, poll in enumerate(self._started) if (code := poll()) is not None}
        if ended or self._sandbox.refusal.exists():
            self._read_for(POLL_S)
            if len(self._ranks) < self._size:
                raise RankFailed(self._why_not_started(ended))
        elif self._ranks and time.monotonic() > self._joined_at + JOIN_WAIT_S:
            said = f"Only {len(self._ranks)} of its {self._size} ranks took a step here."
            raise RankFailed(m.Failed("error", said, hint="A trial needs all its ranks on this machine."))
        elif time.monotonic() > self._checked_at + launch_env.CHECK_HOOKS_EVERY_S:
            self._checked_at = time.monotonic()
            if why := launch_env.why_unhooked(os.getpid(), itself=False):
                raise RankFailed(m.Failed("error", f"The trial was stopped. {why}"))

    def _why_not_started(self, ended: dict[int, int]) -> m.Failed:
        rank, code = min(ended.items(), key=lambda each: (each[1] >= 0, not each[1]), default=(0, 0))
        if self._errors and code >= 0:
            return self._errors[0]  # A launcher's own comes after that of the rank which caused it.
        if code:
            return m.Failed("crashed", f"{f'Rank {rank}' if len(self._started) > 1 else 'The script'} {ending(code)}.")
        said = f"It took no step. {self._no_step.reason}"
        return m.Failed("error", said, ended_after=0, only_ran_models=self._no_step.only_ran_models)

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
        for rank in range(self._size):
            if os.path.exists(file := ranks.rank_path(own, rank)):
                shutil.copyfile(file, ranks.rank_path(str(target), rank))
        if isinstance(traced, m.Traced) and traced.native_file:
            (target.parent / traced.native_file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._sandbox.folder / traced.native_file, target.parent / traced.native_file)
        return traced

    def next_answer(self) -> m.Message:
        try:
            if isinstance(answer := super().next_answer(), m.Started):
                file = self._first.file if self._first and self._is_command else None
                answer.ranks, answer.code = self._size, code_at(Path(file)) if file else None
            return answer
        except RankFailed as error:
            error.failure.hint = self._sandbox.lack_of_room() or error.failure.hint
            raise
        finally:
            if self._sandbox.refusal.exists():  # The cause of whatever else went wrong.
                raise RankFailed(m.Failed("error", self._sandbox.refusal.read_text().partition("\n")[0]))

    def _failure(self, rank: int, failure: m.Failed) -> m.Failed:
        if failure.ended_after is not None and (code := self._exit_code(rank)):
            failure = m.Failed("crashed", f"The script {ending(code)}.")
        return super()._failure(rank, failure)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value)
