"""What the parent can tell about this machine without a framework."""

import getpass
import math
import os
import platform
import re
import socket
import subprocess
import sys
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from profiler_kit.core import VERSION
from profiler_kit.core.errors import ProfkitError

_ARM_CORES = {
    ("0x41", part): f"Arm Neoverse {name}"
    for part, name in (("0xd0c", "N1"), ("0xd40", "V1"), ("0xd49", "N2"), ("0xd4f", "V2"))
}


def check_platform() -> None:
    if sys.platform == "win32":
        raise ProfkitError("profkit measures on Linux and macOS.", "On Windows, run it under WSL.")


def logical_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def usable_cores() -> int:
    """Physical cores within this process's affinity and its container's quota."""
    cores = min(logical_cores(), psutil.cpu_count(logical=False) or logical_cores())
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        cores = min(cores, max(1, math.floor(quota[0] / quota[1])))
    return cores


def default_threads(env: dict[str, str], ranks: int, reserved_cores: int | None) -> int:
    """On a cluster's node, the parent's own environment does not apply."""
    asked = (env if reserved_cores else os.environ | env).get("OMP_NUM_THREADS", "").strip()
    return int(asked) if asked.isdecimal() and int(asked) > 0 else max(1, (reserved_cores or usable_cores()) // ranks)


def free_memory_bytes() -> int:
    free = psutil.virtual_memory().available
    if limit := _numbers("memory.max"):
        with suppress(OSError):
            if found := re.search(r"^anon (\d+)", Path("/sys/fs/cgroup/memory.stat").read_text(), re.MULTILINE):
                free = min(free, limit[0] - int(found[1]))
    return free


def cpu_name() -> str:
    with suppress(OSError):
        if sys.platform == "darwin":
            command = ["sysctl", "-n", "machdep.cpu.brand_string"]
            return subprocess.run(command, capture_output=True, text=True).stdout.strip() or platform.machine()
        facts = Path("/proc/cpuinfo").read_text()
        if found := re.search(r"^model name\s*:\s*(.+)", facts, re.MULTILINE):
            return found[1].strip()
        # An Arm CPU gives only the numbers of its designer and its cores.
        if cores := sorted(set(re.findall(r"CPU implementer\s*:\s*(\w+).*?CPU part\s*:\s*(\w+)", facts, re.DOTALL))):
            return " and ".join(_ARM_CORES.get(core, "Arm core {} {}".format(*core)) for core in cores)
    return platform.processor() or platform.machine()


def cpu_model() -> str:
    """Clouds give unlike chips one name, so this adds their numbers and instructions."""
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        facts = re.findall(r"^(?:cpu family|model|stepping|flags|Features|CPU part)\s*:.*", first, re.MULTILINE)
        return f"{cpu_name()} {zlib.crc32(''.join(facts).encode()):08x}"
    return cpu_name()


def has_bf16() -> bool:
    """Whether the CPU has instructions for it. Where that cannot be read, it is worth a try."""
    with suppress(OSError):
        return "bf16" in Path("/proc/cpuinfo").read_text()
    return True


def environment() -> dict[str, Any]:
    user = None
    with suppress(OSError, KeyError):  # A container's user may have no name.
        user = getpass.getuser()
    return {
        "profkit": VERSION,
        "host": socket.gethostname(),
        "user": user,
        "platform": platform.platform(),
        "cpu": cpu_name(),
        "cores": usable_cores(),
        "logical_cores": logical_cores(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def _numbers(cgroup_file: str) -> list[int]:
    """Empty where the file is absent or says `max`."""
    try:
        return [int(word) for word in Path("/sys/fs/cgroup", cgroup_file).read_text().split()]
    except (OSError, ValueError):
        return []
