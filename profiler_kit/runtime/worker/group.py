"""A trial in processes of its own. The parent sees one worker, which passes each request on and merges the answers."""

import multiprocessing
import os
import socket
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from msgspec import structs

from profiler_kit.core import inbox, messages as m, ranks, wire
from profiler_kit.core.errors import ending
from profiler_kit.runtime.worker.torchrun import start_ranks

Serve = Callable[[socket.socket, str, int], None]
ExitCode = Callable[[], int | None]

DEATH_NOTICE_S = 0.5
"""When a rank dies, the others fail in their next collective. The death is the cause to report."""

POLL_S = 0.1
EXIT_WAIT_S = 10


class RankFailed(Exception):
    def __init__(self, failure: m.Failed) -> None:
        self.failure = failure


class Group:
    """The ranks are below this worker, and so end with it. Each gets `request` as it connects."""

    def __init__(self, request: m.Message, send: Callable[[m.Message], object]) -> None:
        self._inbox, self._send = inbox.Inbox(request), send
        self._started: list[ExitCode] = []
        """One process for each rank, or one that starts them all."""

        self._size = 1
        self._ranks: dict[socket.socket, int] = {}
        self._unread: dict[int, deque[m.Message | None]] = {}
        self._failed: list[int] = []
        """The ranks that have said so, in that order."""

    def start_workload(self, count: int, serve: Serve, framework: str) -> None:
        def start(env: dict[str, str]) -> ExitCode:
            context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
            process = context.Process(target=_be_rank, args=[serve, framework, env, self._inbox.address])
            process.start()
            return lambda: process.exitcode

        self._started, self._size = start_ranks(count, start), count
        self._inbox.start()

    def answer(self, request: m.Message) -> m.Message:
        for channel, rank in self._ranks.items():
            own = request
            if isinstance(request, m.Trace):
                own = structs.replace(request, path=ranks.rank_path(request.path, rank))
            with suppress(OSError):  # A rank that is gone shows in its answer.
                wire.send(channel, own)
        return self.next_answer()

    def next_answer(self) -> m.Message:
        while not (len(self._ranks) == self._size and all(self._unread.values())):
            if received := self._inbox.get(POLL_S if len(self._ranks) < self._size else None):
                self._take(*received)
            else:
                self._check_start()
            if any(unread and isinstance(unread[0], m.Failed | None) for unread in self._unread.values()):
                self._read_for(DEATH_NOTICE_S if self._size > 1 else 0)
                break
        answers = {rank: unread[0] for rank, unread in sorted(self._unread.items()) if unread}
        for rank in (rank for rank, answer in answers.items() if answer is None):
            raise RankFailed(self._death(rank))
        for rank in answers:
            self._unread[rank].popleft()
        failures = [(rank, answer) for rank, answer in answers.items() if isinstance(answer, m.Failed)]
        if failures:
            raise RankFailed(self._failure(*min(failures, key=lambda each: self._failed.index(each[0]))))
        return _merged(list(answers.values())) if self._size > 1 else cast(m.Message, answers[0])

    def _read_for(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while (left_s := deadline - time.monotonic()) > 0 and (received := self._inbox.get(left_s)):
            self._take(*received)

    def _take(self, channel: socket.socket, message: m.Message | None) -> None:
        rank = self._ranks.get(channel)
        if isinstance(message, m.Joined):
            self._join(channel, message)
            self._send(message)
        elif message and m.is_progress(message):
            self._send(message if not rank else m.Alive())
        elif rank is not None:
            self._unread[rank].append(message)
            self._failed += [rank] if isinstance(message, m.Failed) else []
        elif message:
            self._hear(message)

    def _join(self, channel: socket.socket, joined: m.Joined) -> None:
        self._ranks[channel], self._unread[joined.rank] = joined.rank, deque()

    def _hear(self, message: m.Message) -> None:
        """From a process that is no rank."""

    def _check_start(self) -> None:
        """Now and then, until all ranks have joined."""
        for rank, exit_code in enumerate(self._started):
            if exit_code() is not None:
                raise RankFailed(self._death(rank))

    def _failure(self, rank: int, failure: m.Failed) -> m.Failed:
        if failure.bad_usage or self._size == 1:
            return failure
        return structs.replace(failure, message=f"Rank {rank}: {failure.message}")

    def _death(self, rank: int) -> m.Failed:
        code = self._exit_code(rank)
        how = "ended" if code is None else ending(code)
        if self._size == 1:
            return m.Failed("crashed", f"The script {how}.")
        if len(self._started) == 1 and code is not None:
            how = f"ended, and the script {how}"
        return m.Failed("crashed", f"Rank {rank} {how}.")

    def _exit_code(self, rank: int) -> int | None:
        """Of the rank's process, or of the one that started it."""
        exit_code, deadline = self._started[rank % len(self._started)], time.monotonic() + EXIT_WAIT_S
        while (code := exit_code()) is None and time.monotonic() < deadline:
            time.sleep(0.01)
        return code


def _be_rank(serve: Serve, framework: str, env: dict[str, str], address: str) -> None:
    os.environ |= env
    wire.send(channel := inbox.connect(address), joined := m.Joined(int(env["RANK"]), int(env["WORLD_SIZE"])))
    serve(channel, framework, joined.rank)


def _merged(answers: list[Any]) -> m.Message:
    first, count = answers[0], len(answers)
    match first:
        case m.Timed():
            merged = ranks.merge([ranks.RankSteps([answer.block], answer.memory) for answer in answers])[1]
            return m.Timed(merged.blocks[0], merged.memory, work=first.work, facts=first.facts, spans=first.spans)
        case m.Started():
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
