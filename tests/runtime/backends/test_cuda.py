"""The CUDA path: its logic against a fake clock and driver, and the real thing where there is one."""

import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support.program import codes

from profiler_kit import Profiler
from profiler_kit.runtime import clock, telemetry
from profiler_kit.runtime.backends.pytorch.device import device_of, gpu_ids
from profiler_kit.runtime.drivers.workload import WorkloadLoop
from profiler_kit.runtime.nvml import Card

CARDS = {
    "GPU-aaaa": {"bus": "00000000:17:00.0", "milliwatts": 70_000, "reasons": 0x1},
    "GPU-bbbb": {"bus": "00000000:B3:00.0", "milliwatts": 300_000, "reasons": 0x44},
}


@pytest.fixture
def device(monkeypatch):
    """A GPU whose time moves only when told, and whose events can be read only after a wait."""
    state = SimpleNamespace(now=0.0, waits=0, made=0, pending=[])

    class Event:
        def __init__(self, enable_timing):
            state.made += 1

        def record(self, stream):
            self.at, self.done = state.now, False
            state.pending.append(self)

        def query(self):
            return self.done

        def synchronize(self):
            synchronize(None)

        def elapsed_time(self, end):
            assert self.done and end.done
            return end.at - self.at

    def synchronize(device):
        state.waits += 1
        while state.pending:
            state.pending.pop().done = True

    fakes = {
        "Event": Event,
        "synchronize": synchronize,
        "current_stream": lambda device: "stream",
        "is_current_stream_capturing": lambda: False,
        "get_device_properties": lambda _: SimpleNamespace(
            uuid="bbbb", pci_domain_id=0, pci_bus_id=0, pci_device_id=0, total_memory=80e9
        ),
        "get_device_name": lambda device: "A card",
        "max_memory_allocated": lambda device: 100,
        "max_memory_reserved": lambda device: 200,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    return state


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
    )
    assert all(hasattr(pynvml, name) for name in vars(fake))
    monkeypatch.setitem(sys.modules, "pynvml", fake)


def test_phases_are_device_time_and_no_step_waits_or_makes_an_event(device, driver):
    during, skipped = set(), iter([True, False, True, False])

    def run(mark):
        for phase, ms in (("forward", 2.0), ("backward", 5.0)):
            mark(phase)
            device.now += ms
            during.add((device.waits, device.made))
        return next(skipped)

    step = SimpleNamespace(device=device_of(torch.device("cuda")), run=run, is_finite=lambda: True, graphs=lambda: 0)
    timed = WorkloadLoop(step).time(3, lead_steps=1)
    assert timed.block.phase_ms == {"forward": [2.0] * 3, "backward": [5.0] * 3}
    assert (len(during), device.waits, timed.block.skipped) == (1, 2, [1])
    assert set(timed.block.host_ms) == {"forward", "backward"}
    assert (timed.block.gpu.power_w, timed.memory.allocated_bytes, timed.memory.reserved_bytes) == (300, 100, 200)


def test_a_watched_loop_gets_the_devices_times_and_the_drivers_readings_and_never_waits(device, driver, monkeypatch):
    """The GPU needs twice as long as the host, and draws 300 W."""
    monkeypatch.setattr(clock, "perf_counter_ns", lambda: int(device.now / 2 * 1e6))
    monkeypatch.setattr(telemetry.time, "perf_counter", lambda: device.now / 1000)
    sys.modules["pynvml"].nvmlDeviceGetTotalEnergyConsumption = lambda card: 300 * device.now
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with Profiler(mlflow=False, trace=False) as profiler:
        for index in range(200):
            for phase, ms in (("forward", 20.0), ("backward", 50.0), ("validation", 9000.0 * (index == 40))):
                with profiler.phase(phase):
                    device.now += ms
            profiler.step(samples=7)
        assert device.waits == 0
    (result,) = profiler.run.results
    assert result.phase_ms == {"forward": 20, "backward": 50, "update": None, "other": 0}
    assert (result.host_phase_ms["backward"], result.peak_memory_bytes, result.device_name) == (25, 100, "A card")
    assert (result.gpu.power_w, result.gpu.utilization_percent, "throttled" in codes(result)) == (300, 97, True)
    assert result.gpu.energy_j_per_sample == pytest.approx(300 * 0.070 / 7)


@pytest.mark.parametrize("uuid", ["bbbb", "unknown-to-the-driver"])
def test_the_card_is_found_by_identity_and_not_by_index(uuid, driver, monkeypatch):
    # What torch reports for cuda:0 under CUDA_VISIBLE_DEVICES=1.
    card = SimpleNamespace(uuid=uuid, pci_domain_id=0, pci_bus_id=0xB3, pci_device_id=0, total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    sample = Card.find(gpu_ids(torch.device("cuda:0"))).sample()
    assert (sample.power_w, sample.utilization_percent, sample.sm_clock_mhz) == (300, 97, 1410)
    assert sample.throttle_reasons == ["power cap", "hardware thermal slowdown"]
    assert (sample.energy_j, sample.memory_used_bytes) == (None, None)


def test_an_unknown_card_or_no_driver_gives_no_readings(driver, monkeypatch):
    assert Card.find(["GPU-cccc", "00000000:01:00.0"]) is None
    monkeypatch.setitem(sys.modules, "pynvml", None)
    assert Card.find(["GPU-aaaa"]) is None


@pytest.mark.gpu
def test_a_real_gpu_gives_memory_power_energy_and_kernels(measure):
    (result,) = measure("resnet50", device="cuda", batch_size=32, steps=None, warmup=None, time=7, trace=True).results
    assert result.status == "ok", result.traceback
    assert 3 * 4 * result.parameters < result.peak_memory_bytes <= result.peak_reserved_bytes
    assert result.gpu.energy_j_per_sample * result.samples_per_s == pytest.approx(result.gpu.power_w, rel=0.35)
    assert result.analysis.operators[0].device_ms > 0


@pytest.mark.gpu
def test_a_real_gpu_runs_every_precision_soundly(measure):
    run = measure("unet", device="cuda", batch_size=4, precision="fp32-strict,tf32,fp16", warmup=None)
    assert [(result.status, result.numerics.ok) for result in run.results] == [("ok", True)] * 3


@pytest.mark.gpu
def test_a_real_gpu_replays_cuda_graphs(measure):
    (result,) = measure(":convnet", device="cuda", compile="reduce-overhead", warmup=None).results
    assert (result.status, result.applied["cuda_graphs_skipped"]) == ("ok", 0), result.traceback
    assert "setting_had_no_effect" not in codes(result)


@pytest.mark.gpu
def test_a_real_gpu_finds_the_largest_batch(measure):
    (result,) = measure("resnet50", device="cuda", batch_size="max", memory_limit="2GB").results
    assert (result.status, 1e9 < result.peak_reserved_bytes <= 2e9) == ("ok", True)
