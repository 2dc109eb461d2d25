"""What our own loop asks of a device, and when."""

from types import SimpleNamespace
from unittest.mock import Mock

from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers.workload import WorkloadLoop


def loop_on(device, run, is_finite=lambda: True):
    return WorkloadLoop(SimpleNamespace(device=device, run=run, is_finite=is_finite, graphs=lambda: 0))


def test_no_step_waits_for_the_device_or_makes_an_event():
    wait, new_event, during = Mock(), Mock(side_effect=lambda: Mock(elapsed_time=lambda end: 1.0)), set()

    def run(mark):
        for phase in ("forward", "backward"):
            mark(phase)
            during.add((wait.call_count, new_event.call_count))

    loop_on(Device(new_event=new_event, stream=object, wait=wait), run).time(3, lead_steps=1)
    assert (len(during), wait.call_count) == (1, 2)


def test_our_look_at_the_outputs_is_not_in_the_peak():
    taken = []
    device = Device(peak_memory=lambda: (max(taken, default=1), None), reset_peak_memory=taken.clear)
    loop = loop_on(device, lambda mark: (mark("forward"), taken.append(100))[1], lambda: not taken.append(900))
    assert [loop.time(2).memory.allocated_bytes for _ in range(2)] == [100, 100]
