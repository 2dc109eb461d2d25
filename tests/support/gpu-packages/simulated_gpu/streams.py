"""The card's queues, which run in real time. A launch returns at once, and a wait sleeps until its work is done."""

import threading
import weakref
from collections import deque
from time import monotonic, sleep

import torch

DEVICE = torch.device("cuda", 0)
MOST_QUEUED = 1024
"""With more launches pending, the next one blocks."""

_streams = weakref.WeakSet()
_local = threading.local()


class Stream:
    device, device_index = DEVICE, 0

    def __init__(self, device=None, priority=0):
        self.busy_until, self._queued = 0.0, deque(maxlen=MOST_QUEUED)
        self.cuda_stream = self.stream_id = len(_streams)
        self.capture = None
        """The graph that records this stream's launches."""

        _streams.add(self)

    def __enter__(self):
        _local.outer_streams = [*getattr(_local, "outer_streams", []), current()]
        set_current(self)
        return self

    def __exit__(self, *error):
        set_current(_local.outer_streams.pop())

    def launch(self, seconds=0.0):
        """Gives the time at which the work starts."""
        if self.capture:
            self.capture.seconds += seconds
            return monotonic()
        if len(self._queued) == MOST_QUEUED:
            _sleep_until(self._queued[0])
        start = max(self.busy_until, monotonic())
        self.busy_until = start + seconds
        self._queued.append(self.busy_until)
        return start

    def synchronize(self):
        _refuse_in_capture()
        _sleep_until(self.busy_until)

    def query(self):
        return self.busy_until <= monotonic()

    def is_capturing(self):
        return self.capture is not None

    def record_event(self, event=None):
        (event := event or Event()).record(self)
        return event

    def wait_event(self, event):
        self.busy_until = max(self.busy_until, event.at or 0.0)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())


class Event:
    device = DEVICE

    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self.at, self._is_timed = None, enable_timing

    def record(self, stream=None):
        self.at = (stream or current()).launch()

    def wait(self, stream=None):
        (stream or current()).wait_event(self)

    def query(self):
        _refuse_in_capture()
        return (self.at or 0.0) <= monotonic()

    def synchronize(self):
        _refuse_in_capture()
        _sleep_until(self.at or 0.0)

    def elapsed_time(self, end):
        if not all(each._is_timed and each.at and each.query() for each in (self, end)):
            raise RuntimeError("Both events must be timed, recorded and completed before calculating elapsed time.")
        return 1000 * (end.at - self.at)


DEFAULT = Stream()


def current(device=None):
    return getattr(_local, "stream", DEFAULT)


def set_current(stream):
    _local.stream = stream or current()


def synchronize(device=None):
    for stream in list(_streams):
        stream.synchronize()


def _refuse_in_capture():
    if current().capture:
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def _sleep_until(moment):
    if (left := moment - monotonic()) > 0:
        sleep(left)
