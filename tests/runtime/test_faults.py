"""No fault of ours may end real training, or change it."""

import gc
import os
import signal
import socket
import weakref

import pytest

from profiler_kit.core import messages as m, wire
from profiler_kit.core.config import Config, Plan
from profiler_kit.runtime import faults
from profiler_kit.runtime.drivers import outbox


@pytest.fixture
def reported():
    faults.report_to((errors := []).append)
    yield errors
    faults.report_to(None)


@pytest.mark.parametrize("hook", [lambda run, x: 1 / 0, lambda run, x: run(x) / 0], ids=["before", "after"])
def test_the_original_runs_once_wherever_the_hook_fails(reported, hook):
    calls = []
    assert faults.observe(hook, lambda x: calls.append(x) or 7, 3) == 7
    assert calls == [3] and [type(each) for each in reported] == [ZeroDivisionError]


def test_the_originals_own_error_reaches_the_script_and_keeps_nothing_alive(reported):
    def original():
        batch = {1}
        kept.append(weakref.ref(batch))
        raise KeyError

    def failing(run):
        try:
            run()
        finally:
            raise ValueError

    kept = []
    gc.disable()
    try:
        for hook in (lambda run: run(), failing):
            try:
                faults.observe(hook, original)
            except KeyError:
                kept.append("raised")
        assert kept[0]() is None and kept[1::2] == ["raised", "raised"] and len(reported) == 1
    finally:
        gc.enable()


def _preempted(number, frame):
    raise TimeoutError


@pytest.mark.parametrize("handler", [_preempted, lambda *arguments: _preempted(0, None)])
def test_what_a_signal_handler_raises_within_a_hook_is_the_scripts(reported, handler):
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            faults.guarded(lambda: signal.raise_signal(signal.SIGUSR1))()
        with pytest.raises(TimeoutError), faults.ignored():
            signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert not reported


def test_a_reader_that_pauses_holds_nothing_up_and_misses_nothing(monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG_BYTES", 2 << 20)
    ours, theirs = socket.socketpair()
    monkeypatch.setattr(outbox.inbox, "connect", lambda address: theirs)
    wire.send(ours, m.Watch(Config(model="train.py"), Plan()))
    with ours, theirs:
        box, texts = outbox.Outbox(""), [os.urandom(25_000).hex() for _ in range(20)]
        for text in texts:
            box.send(m.Remark(text))
        found = [wire.decode(lambda size: box.send(m.Alive()) or ours.recv(size)).text for _ in texts]
        assert found == texts
        with pytest.raises(OSError, match="no longer reads"):
            box.send(m.Remark("x" * (4 << 20)))
