"""The driver's readings. Those of memory and processes come from the ledger, and the others are constants."""

import time
from types import SimpleNamespace

from simulated_gpu import BUS, MEMORY_BYTES, NAME, UUID, ledger

WATTS = 250
_BUS_ID = f"00000000:{BUS:02X}:00.0"


def install(pynvml, replace=setattr):
    def handle(wanted):
        def find(name):
            if name != wanted:
                raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
            return NAME

        return find

    def memory(card, version=None):
        used = sum(ledger.shares().values())
        return SimpleNamespace(total=MEMORY_BYTES, used=used, free=MEMORY_BYTES - used)

    def processes(card):
        return [SimpleNamespace(pid=pid, usedGpuMemory=size) for pid, size in ledger.shares().items()]

    functions = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "simulated",
        "DeviceGetCount": lambda: 1,
        "DeviceGetHandleByIndex": handle(0),
        "DeviceGetHandleByUUID": handle(f"GPU-{UUID}"),
        "DeviceGetHandleByPciBusId": handle(_BUS_ID),
        "DeviceGetName": lambda card: NAME,
        "DeviceGetUUID": lambda card: f"GPU-{UUID}",
        "DeviceGetPciInfo": lambda card: SimpleNamespace(busId=_BUS_ID),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses": processes,
        "DeviceGetComputeMode": lambda card: pynvml.NVML_COMPUTEMODE_DEFAULT,
        "DeviceGetCurrentClocksEventReasons": lambda card: 0,
        "DeviceGetPowerUsage": lambda card: 1000 * WATTS,
        "DeviceGetTotalEnergyConsumption": lambda card: round(1000 * WATTS * time.monotonic()),
    }
    for name, function in functions.items():  # The rest raise NVMLError, as a reading that a card lacks does.
        replace(pynvml, f"nvml{name}", function)
