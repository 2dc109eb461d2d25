"""A trial with several ranks. The parent sees one worker, which passes each request on and merges the answers."""

import os
import select
import socket
import tempfile
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from msgspec import structs

from profiler_kit.core import messages as m, ranks
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ending

Serve = Callable[[socket.socket, str, tuple[int, str]], None]

DEATH_NOTICE_S = 0.5
"""When a rank dies, the others fail in their next collective. The death is the cause to report."""


class RankFailed(Exception):
    def __init__(self, failure: m.Failed) -> None:
        self.failure = failure


class Group:
    """The ranks stay in this worker's process group, and so end with it."""

    def __init__(self, config: Config, parallel: Any, serve: Serve, send: Callable[[m.Message], object]) -> None:
        parallel.check_supported(config)
        self._send = send
        folder = tempfile.mkdtemp(dir=os.environ.get(m.SCRATCH_VARIABLE))
        self._agent, theirs = socket.socketpair()
        with socket.socket(socket.AF_UNIX) as listener, theirs:
            listener.bind(address := _short(os.path.join(folder, "ranks")))
            listener.listen(config.ranks)
            if os.fork() == 0:
                try:
                    failed = parallel.launch(config.ranks, folder, _be_rank, serve, config.framework, folder, address)
                    said = [f"Rank {rank} {ending(code)}." for rank, code in failed.items()]
                    m.send(theirs, m.Failed("crashed", " ".join(said) or "A rank exited."))
                except BaseException as error:
                    traceback.print_exc()
                    m.send(theirs, m.Failed("crashed", f"The ranks could not be started: {error}"))
                finally:
                    os._exit(0)
            theirs.close()
            joined: dict[int, socket.socket] = {}
            while len(joined) < config.ranks:
                if self._agent in select.select([listener, self._agent], [], [])[0]:
                    raise self._death(None)
                channel = listener.accept()[0]
                joined[channel.recv(1)[0]] = channel
        self._channels = [joined[rank] for rank in sorted(joined)]

    def answer(self, request: m.Message) -> m.Message:
        for rank, channel in enumerate(self._channels):
            own = request
            if isinstance(request, m.Trace):
                own = structs.replace(request, path=ranks.rank_path(request.path, rank))
            with suppress(OSError):  # A rank that is gone shows in its answer.
                m.send(channel, own)
        return self.next_answer()

    def next_answer(self) -> m.Message:
        answers = self._answers()
        return _merged(answers) if len(answers) > 1 else cast(m.Message, answers[0])

    def _answers(self) -> list[Any]:
        answers: dict[socket.socket, m.Message] = {}
        failure = None
        while waiting := [channel for channel in self._channels if channel not in answers]:
            ready = select.select(waiting, [], [], DEATH_NOTICE_S if failure else None)[0]
            if not ready:
                break
            for channel in ready:
                try:
                    answer = m.receive(channel)
                except (EOFError, OSError):
                    raise self._death(self._channels.index(channel)) from None
                if m.is_progress(answer):
                    self._send(answer if channel is self._channels[0] else m.Alive())
                    continue
                answers[channel] = answer
                if isinstance(answer, m.Failed) and failure is None:
                    failure = self._failure(self._channels.index(channel), answer)
        if failure:
            raise RankFailed(failure)
        return [answers[channel] for channel in self._channels]

    def _failure(self, rank: int, failure: m.Failed) -> m.Failed:
        return failure if failure.bad_usage else structs.replace(failure, message=f"Rank {rank}: {failure.message}")

    def _death(self, rank: int | None) -> RankFailed:
        self._agent.settimeout(10)  # A rank that exits with 0 is no failure to the agent, which then says nothing.
        try:
            return RankFailed(cast(m.Failed, m.receive(self._agent)))
        except (EOFError, OSError):
            return RankFailed(m.Failed("crashed", "A rank ended." if rank is None else f"Rank {rank} ended."))


def _short(path: str) -> str:
    """A socket's path may have about 100 bytes, which a temporary folder alone can pass."""
    if len(os.fsencode(path)) < 100:
        return path
    folder, name = os.path.split(path)
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}/{name}"


def _be_rank(serve: Serve, framework: str, folder: str, address: str) -> None:
    rank, channel = int(os.environ["RANK"]), socket.socket(socket.AF_UNIX)
    channel.connect(address)
    channel.sendall(bytes([rank]))
    serve(channel, framework, (rank, folder))


def _merged(answers: list[Any]) -> m.Message:
    first, count = answers[0], len(answers)
    match first:
        case m.Timed():
            merged = ranks.merge([ranks.RankSteps([answer.block], answer.memory) for answer in answers])[1]
            return m.Timed(merged.blocks[0], merged.memory)
        case m.Began():
            return structs.replace(
                first,
                memory=ranks.most([answer.memory for answer in answers]),
                samples_per_step=first.samples_per_step and count * first.samples_per_step,
                flops_per_step=first.flops_per_step and count * first.flops_per_step,
                tokens_per_step=first.tokens_per_step and count * first.tokens_per_step,
            )
        case m.Effects():
            return structs.replace(first, flops_per_step=first.flops_per_step and count * first.flops_per_step)
    return cast(m.Message, first)
