"""Whether trials fit together, from numbers written by hand."""

import pytest

from profiler_kit.core.catalog import Source
from profiler_kit.core.config import UNKNOWN, Config, Plan
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.nvml import CardState
from profiler_kit.measure.schedule.jobs import Job, Needs
from profiler_kit.measure.schedule.room import fit_together

GB = 10**9


def job(device, device_gb=0, host_gb=0):
    config = Config(model="", device=device)
    needs = Needs(int(device_gb * GB), host_gb * GB, (f"GPU-{device}",))
    return Job(config, Source(target=""), Measurement(config=config, plan=Plan(), label=""), needs=needs)


@pytest.mark.parametrize(
    ("live", "waiting", "fits"),
    [
        ([job("cuda:0", 3, 1)], [job(UNKNOWN)], True),
        ([job("cuda:0", 6, 1)], [job(UNKNOWN)], False),  # A script that has not run is taken for its like.
        ([job("cuda:0", 6, 1)], [job("cuda:0", 0.5, 1)], True),
        ([job("cuda:0", 6, 1)], [job("cuda:1", 6, 1)], True),
        ([], [job("cuda:0", 0.5, 1)] * 8, False),  # Their contexts take more than their tensors.
        ([job("cuda:0", 1, 30)], [job(UNKNOWN)], False),  # The host is full, and the card is not.
        ([], [job("cuda:0", 10, 99)], True),  # Alone, only trying tells.
    ],
)
def test_on_cards_of_10_gb_and_a_host_with_32_free(live, waiting, fits):
    cards = {f"gpu-cuda:{index}": CardState("A card", free_bytes=10 * GB) for index in range(2)}
    assert fit_together(live, waiting, cards, 32 * GB) == fits
