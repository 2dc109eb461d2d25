"""The NVIDIA driver's readings. Any of them may be missing, and is then None."""

from collections.abc import Callable, Sequence
from typing import Any

from profiler_kit.core.measurement import GpuSample

_THROTTLE_REASONS = {
    0x4: "power cap",
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}


class Card:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        self._handle = handle

    @classmethod
    def find(cls, ids: Sequence[str]) -> "Card | None":
        """By UUID or PCI bus id, never by index: NVML ignores CUDA_VISIBLE_DEVICES."""
        if not ids:
            return None
        try:
            import pynvml
        except ImportError:
            return None
        for name in ids:
            by_uuid = name.startswith(("GPU-", "MIG-"))
            lookup = pynvml.nvmlDeviceGetHandleByUUID if by_uuid else pynvml.nvmlDeviceGetHandleByPciBusId
            try:
                pynvml.nvmlInit()
                return cls(pynvml, lookup(name))
            except pynvml.NVMLError:
                continue
        return None

    def sample(self) -> GpuSample:
        reasons = self._read("CurrentClocksEventReasons") or self._read("CurrentClocksThrottleReasons") or 0
        return GpuSample(
            utilization_percent=self._read("UtilizationRates", then=lambda rates: rates.gpu),
            power_w=self._read("PowerUsage", then=_from_milli),
            sm_clock_mhz=self._read("ClockInfo", self._nvml.NVML_CLOCK_SM),
            memory_used_bytes=self._read("MemoryInfo", then=lambda memory: memory.used),
            energy_j=self.energy_j(),
            throttle_reasons=[name for bit, name in _THROTTLE_REASONS.items() if reasons & bit],
        )

    def energy_j(self) -> Any:
        return self._read("TotalEnergyConsumption", then=_from_milli)

    def describe(self) -> dict[str, Any]:
        try:
            driver = self._nvml.nvmlSystemGetDriverVersion()
        except self._nvml.NVMLError:
            driver = None
        return {
            "driver": driver,
            "power_limit_w": self._read("EnforcedPowerLimit", then=_from_milli),
            "persistence_mode": self._read("PersistenceMode", then=bool),
        }

    def _read(self, what: str, *args: Any, then: Callable[[Any], Any] = lambda value: value) -> Any:
        try:
            return then(getattr(self._nvml, f"nvmlDeviceGet{what}")(self._handle, *args))
        except (self._nvml.NVMLError, AttributeError):
            return None


def _from_milli(value: int) -> float:
    return value / 1000
