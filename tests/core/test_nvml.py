"""Reading the driver of a machine with two cards. The simulated card is alone, and never throttles."""

import sys
from types import SimpleNamespace

import pynvml
import pytest

from profiler_kit.core import nvml
from profiler_kit.core.nvml import Card

CARDS = {
    "GPU-aaaa": {"bus": "00000000:17:00.0", "milliwatts": 70_000, "reasons": 0x1},
    "GPU-bbbb": {"bus": "00000000:B3:00.0", "milliwatts": 300_000, "reasons": 0x44},
}


@pytest.fixture
def driver(monkeypatch):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def by_bus(bus):
        return next((card for card in CARDS.values() if card["bus"] == bus), None) or unsupported()

    fake = SimpleNamespace(
        NVMLError=pynvml.NVMLError,
        NVML_CLOCK_SM=pynvml.NVML_CLOCK_SM,
        nvmlInit=lambda: None,
        nvmlDeviceGetHandleByUUID=lambda uuid: CARDS.get(uuid) or unsupported(),
        nvmlDeviceGetHandleByPciBusId=by_bus,
        nvmlDeviceGetPowerUsage=lambda card: card["milliwatts"],
        nvmlDeviceGetCurrentClocksEventReasons=lambda card: card["reasons"],
        nvmlDeviceGetUtilizationRates=lambda card: SimpleNamespace(gpu=97),
        nvmlDeviceGetClockInfo=lambda card, kind: 1410,
        nvmlDeviceGetTotalEnergyConsumption=unsupported,
        nvmlMemory_v2=pynvml.nvmlMemory_v2,
        NVML_COMPUTEMODE_EXCLUSIVE_PROCESS=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )
    assert all(hasattr(pynvml, name) for name in vars(fake))
    monkeypatch.setitem(sys.modules, "pynvml", fake)


@pytest.mark.parametrize("uuid", ["GPU-bbbb", "GPU-unknown-to-the-driver"])
def test_the_card_is_found_by_identity_and_not_by_index(uuid, driver):
    sample = Card.find([uuid, "00000000:B3:00.0"]).sample()
    assert (sample.power_w, sample.utilization_percent, sample.sm_clock_mhz) == (300, 97, 1410)
    assert sample.throttle_reasons == ["power cap", "hardware thermal slowdown"]
    assert (sample.energy_j, sample.memory_used_bytes) == (None, None)


def test_an_unknown_card_or_no_driver_gives_no_readings(driver, monkeypatch):
    assert Card.find(["GPU-cccc", "00000000:01:00.0"]) is None
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Card.find(["GPU-aaaa"]) is None


def test_another_program_and_an_exclusive_card_are_seen(driver):
    vars(sys.modules["pynvml"]).update(
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: list(CARDS.values())[index],
        nvmlDeviceGetPciInfo=lambda card: SimpleNamespace(busId=card["bus"]),
        nvmlDeviceGetMemoryInfo=lambda card, version: SimpleNamespace(used=card["milliwatts"] * 10**4, free=5),
        nvmlDeviceGetComputeMode=lambda card: 3 * (card["reasons"] == 1),
    )
    idle, busy = (nvml.state_of([bus], nvml.card_states()) for bus in ("0000:17:00.0", "00000000:b3:00.0"))
    assert (idle.is_shared, idle.exclusive, busy.is_shared, busy.exclusive) == (False, True, True, False)
