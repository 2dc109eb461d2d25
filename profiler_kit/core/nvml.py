"""The NVIDIA driver's readings. Any of them may be missing, and is then None."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct

from profiler_kit.core.measurement import POWER_CAP, GpuSample

_THROTTLE_REASONS = {
    0x4: POWER_CAP,
    0x8: "hardware slowdown",
    0x20: "software thermal slowdown",
    0x40: "hardware thermal slowdown",
    0x80: "power brake",
}

SHARED_BYTES = 10**9
"""A desktop's display takes less."""


class CardState(Struct, frozen=True):
    """A card's state, read while profkit has nothing on it."""

    name: str
    used_bytes: int = 0
    free_bytes: int | None = None
    processes: tuple[int, ...] = ()
    """Their ids, which in a container may be the host's."""

    exclusive: bool = False
    """Whether it admits one process at a time."""

    @property
    def is_shared(self) -> bool:
        return bool(self.processes) or self.used_bytes > SHARED_BYTES


def card_states() -> dict[str, CardState]:
    """Every card, by its UUID and by its bus id. Empty without a driver."""
    states: dict[str, CardState] = {}
    with suppress(Exception):  # Other packages install an older module of this name, and no training may fail for it.
        import pynvml

        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            with suppress(pynvml.NVMLError):
                card = Card(pynvml, pynvml.nvmlDeviceGetHandleByIndex(index))
                states |= dict.fromkeys(card.ids(), card.state())
    return states


def state_of(ids: Sequence[str], states: dict[str, CardState]) -> CardState | None:
    return next((states[_key(name)] for name in ids if _key(name) in states), None)


def _key(name: str) -> str:
    """A card's UUID or bus id in one spelling. A bus id's domain may have four digits or eight."""
    return name.lower() if name.startswith(("GPU-", "MIG-")) else name.lower()[-12:]


class Card:
    def __init__(self, nvml: Any, handle: Any) -> None:
        self._nvml = nvml
        self._handle = handle

    @classmethod
    def find(cls, ids: Sequence[str]) -> "Card | None":
        """The card with one of these UUIDs or PCI bus ids. An index would not do: NVML ignores CUDA_VISIBLE_DEVICES."""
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

    def ids(self) -> list[str]:
        return [_key(name) for name in (self._read("UUID"), self._read("PciInfo", then=lambda pci: pci.busId)) if name]

    def state(self) -> CardState:
        # The first version of this reading counts what the driver keeps for itself as used.
        memory = self._read("MemoryInfo", getattr(self._nvml, "nvmlMemory_v2", None))
        return CardState(
            name=self._read("Name") or "GPU",
            used_bytes=memory.used if memory else 0,
            free_bytes=memory.free if memory else None,
            processes=tuple(each.pid for each in self._read("ComputeRunningProcesses") or ()),
            exclusive=self._read("ComputeMode") == self._nvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        )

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
        except (self._nvml.NVMLError, AttributeError, TypeError):
            return None


def _from_milli(value: int) -> float:
    return value / 1000
