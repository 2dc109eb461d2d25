"""The CUDA path: its logic against a fake clock and driver, and the real thing where there is one."""

import dataclasses
import sys
from types import SimpleNamespace

import pynvml
import pytest
import torch
from support.made_up import of_trials, trial
from support.program import codes

from profiler_kit import Profiler
from profiler_kit.core import messages as m, nvml
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.nvml import Card
from profiler_kit.runtime import clock, telemetry
from profiler_kit.runtime.backends.pytorch import backend, knobs
from profiler_kit.runtime.backends.pytorch.device import device_of, gpu_ids
from profiler_kit.runtime.backends.pytorch.numerics import mantissa_bits
from profiler_kit.runtime.backends.pytorch.script.replays import follow_replays
from profiler_kit.runtime.drivers.feeding import Feeder
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.drivers.user_loop import UserLoop
from profiler_kit.runtime.drivers.workload import WorkloadLoop

CARDS = {
    "GPU-aaaa": {"bus": "00000000:17:00.0", "milliwatts": 70_000, "reasons": 0x1},
    "GPU-bbbb": {"bus": "00000000:B3:00.0", "milliwatts": 300_000, "reasons": 0x44},
}


@pytest.fixture
def device(monkeypatch):
    """A GPU whose time moves only when told, and whose events can be read only after a wait."""
    state = SimpleNamespace(now=0.0, waits=0, made=0, pending=[], capturing=False)

    class Event:
        def __init__(self, enable_timing):
            state.made += 1

        def record(self, stream):
            self.at, self.done = state.now, False
            state.pending.append(self)

        def query(self):
            assert not state.capturing, "That spoils the capture."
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
        "is_current_stream_capturing": lambda: state.capturing,
        "get_device_properties": lambda _: SimpleNamespace(
            uuid="bbbb", pci_domain_id=0, pci_bus_id=0, pci_device_id=0, total_memory=80e9
        ),
        "get_device_name": lambda device: "A card",
        "max_memory_allocated": lambda device: 100,
        "max_memory_reserved": lambda device: 200,
        "memory_allocated": lambda device: 50,
        "reset_peak_memory_stats": lambda device: None,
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
        nvmlMemory_v2=pynvml.nvmlMemory_v2,
        NVML_COMPUTEMODE_EXCLUSIVE_PROCESS=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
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


def stepping(run, is_finite=lambda: True, **changes):
    gpu = dataclasses.replace(device_of(torch.device("cuda")), **changes)
    return SimpleNamespace(device=gpu, run=run, is_finite=is_finite, graphs=lambda: 0, min_warmup_steps=0)


@pytest.fixture
def allocate(device, monkeypatch):
    """Takes that many bytes for a moment."""
    peak = [0]
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: max(peak))
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: peak.__setitem__(slice(None), [1]))
    return peak.append


def test_our_look_at_the_outputs_is_not_in_the_peak(allocate):
    loop = WorkloadLoop(stepping(lambda mark: (mark("forward"), allocate(100))[1], lambda: not allocate(900)))
    assert [loop.time(2).memory.allocated_bytes for _ in range(2)] == [100, 100]


def test_under_cuda_graphs_the_peak_is_the_recordings_and_not_the_searchs(allocate, device):
    sizes = iter([900, 100])

    def run(mark):
        mark("forward")
        device.now += 1
        allocate(next(sizes, 0))

    loop = WorkloadLoop(stepping(run, replays_graphs=True))
    loop.warm_up(3)
    loop.recorder.telemetry.reset_memory()
    assert loop.time(2).memory.allocated_bytes == 100


def test_a_slow_copy_has_its_own_figure_and_its_own_advice(device):
    def spend(ms):
        device.now += ms

    step = stepping(lambda mark: (mark("forward"), spend(10))[1])
    step.feed = lambda batch: spend(8)
    block = WorkloadLoop(step, feeder=Feeder((spend(2) or torch.ones(4) for _ in range(9)), 4)).time(4).block
    result = of_trials([trial([block])], device="cuda")
    assert result.phase_parts_ms["data"] == {"copy to the device": 8, "steady wait": 2}
    advice = result.findings[codes(result).index("input_bound")].message
    assert "40% of the step" in advice and "pin_memory" in advice and "workers" not in advice


def test_a_capture_is_not_disturbed_and_each_replay_is_a_step(device, monkeypatch):
    class Graph:
        def capture_begin(self):
            device.capturing = True

        def capture_end(self):
            device.capturing = False

        def replay(self):
            device.now += 7

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    sent = []
    loop = UserLoop(Plan(trace=False, warmup=2), None, sent.append)
    loop.observer.describe = lambda began: device_of(torch.device("cuda"), watched=True)
    follow_replays(StepFinder(loop))
    counted = []
    loop.observer.start_counting = lambda *_, **__: True
    loop.observer.add_counts = lambda began: not counted.append(device.capturing or device.now > 3)

    def step():
        loop.clock.mark("forward")
        device.now += 1
        loop.end_step(4)
        loop.between_steps()

    for _ in range(2):
        step()
    loop.clock.mark("forward")
    loop.end_step(4)
    (graph := Graph()).capture_begin()
    step()
    graph.capture_end()
    for _ in range(20):
        graph.replay()
    loop.finish()
    blocks = [each.block for each in sent if isinstance(each, m.Timed) and not each.warming_up]
    assert not [each for each in sent if isinstance(each, m.Remark)]
    assert {ms for block in blocks for ms in block.phase_ms.get("step", ())} == {7}
    assert len(counted) == 1 and not counted[0]  # The count of FLOPs had ended before the capture began.
    assert sum(block.samples for block in blocks) == 4 * sum(block.steps for block in blocks) >= 4 * 19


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


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cudnn])
def test_strict_fp32_also_undoes_the_newer_tf32_switches(owner):
    before = knobs.read()
    try:
        owner.fp32_precision = "tf32"
        assert knobs.read()["cudnn.allow_tf32"] is True
        knobs.apply(knobs.STRICT)
        backends = torch.backends
        assert "tf32" not in [x.fp32_precision for x in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)]
    finally:
        knobs.apply(before)


@pytest.mark.parametrize(
    ("hip", "card", "bits"), [(None, (8, 0), 10), (None, (7, 0), 16), ("6", "gfx90a", 16), ("6", "gfx942:xnack-", 10)]
)
def test_the_limits_follow_the_arithmetic_that_the_card_has(hip, card, bits, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0) if hip else card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    assert mantissa_bits(Config(model="", device="cuda"), {"matmul_precision": "medium"}) == bits


def test_cudnn_without_an_algorithm_is_out_of_memory():
    error = RuntimeError("FIND was unable to find an engine to execute this computation after trying 0 plans.")
    assert backend.explain(error, Config(model="", device="cuda"))[0] == "out_of_memory"


def test_a_mismatched_cudnn_blocks_nothing_and_no_card_is_counted_before_the_fork(device, monkeypatch):
    def refuse():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.cuda, "device_count", refuse)
    backend.parallel.check_supported(Config(model="", device="cuda", ranks=2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(Unsupported, match="need 2 GPUs"):
        backend.parallel.join(Config(model="", device="cuda", ranks=2), 0, "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", refuse)
    assert backend.describe().devices == {"cuda:0": "A card"}


@pytest.mark.gpu
def test_a_real_gpu_gives_the_known_answers(cli):
    done = cli("doctor", "--verify", "--device", "cuda")
    assert done.code == 0, done.out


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
