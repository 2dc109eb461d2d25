"""Check what a measurement depends on: packages, devices, a compiler and a quiet machine."""

import importlib.metadata
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Literal

import psutil
from msgspec import Struct

from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.lines import allow_sampling
from profiler_kit.measure.commands.runner import launchers_for
from profiler_kit.measure.stacks import py_spy
from profiler_kit.measure.workers import host
from profiler_kit.measure.workers.processes import DEFAULT_TIMEOUT_S, Launchers, WorkerFailed


class Check(Struct, frozen=True):
    name: str
    status: Literal["ok", "note", "problem"]
    detail: str


def checks() -> list[Check]:
    noise = _noise()  # First, before our own processes add to it.
    with launchers_for([]) as launchers:
        return [*_framework(launchers), _patches(), _stacks(), *_packages(), _compiler(), noise]


def _framework(launchers: Launchers) -> Iterator[Check]:
    try:
        with closing(launchers.worker(DEFAULT_FRAMEWORK, {}, Plan(), DEFAULT_TIMEOUT_S)) as worker:
            found = worker.ask(m.Describe(), m.Machine)
    except WorkerFailed as error:
        yield Check("torch", "problem", f"{error} Reinstall torch and torchvision as a matching pair.")
        return
    versions = found.environment
    yield Check(
        "torch", "ok", f"{versions['torch']}, torchvision {versions['torchvision']}, Python {versions['python']}"
    )
    yield Check("cpu", "ok", f"{host.cpu_name()}, {host.usable_cores()} usable cores, {versions['cpu_capability']}")
    for gpu in versions["gpus"]:
        if gpu["driver"]:
            yield Check(gpu["device"], "ok", f"{gpu['name']}, driver {gpu['driver']}, CUDA {versions['cuda']}")
        else:
            yield Check(gpu["device"], "note", f"{gpu['name']}, without NVML: no power, clocks or energy.")
    if versions["gpus"]:
        yield _triton(launchers, versions["gpus"][0]["device"])
    if "mps" in found.devices:
        yield Check("mps", "ok", found.devices["mps"])
    if not found.devices:
        yield Check("gpu", "note", f"None found. {found.advice['cuda']} if you have one.")


def _triton(launchers: Launchers, device: str) -> Check:
    try:
        with closing(launchers.worker(DEFAULT_FRAMEWORK, {}, Plan(), DEFAULT_TIMEOUT_S)) as worker:
            worker.ask(m.TryCompiler(device), m.Compiled)
    except WorkerFailed as error:
        needs = "--compile needs the `triton` package, a C compiler (gcc, or set CC) and Python's headers."
        return Check("triton", "note", f"Compiling for {device} failed: {str(error).rstrip('.')}. {needs}")
    return Check("triton", "ok", f"Compiled a kernel for {device}.")


def _patches() -> Check:
    """In a process of its own, since a worker may not even start without one of these names."""
    command = [sys.executable, "-P", "-m", "profiler_kit.runtime.backends.pytorch.patches"]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not done.returncode:
        return Check("patches", "ok", "torch has every name that profkit patches, and every private one that it uses.")
    said = " ".join(done.stdout.splitlines() or done.stderr.splitlines()[-1:])
    return Check("patches", "problem", f"{said} Upgrade profkit, or install an earlier torch.")


def _stacks() -> Check:
    allow_sampling(os.getpid())
    if py_spy.dump(os.getpid()):
        return Check("py-spy", "ok", "It can read a script's stacks, and so name its slowest lines.")
    said = "It cannot read a Python's stack here, so results have no lines."
    return Check("py-spy", "note", f"{said} Run `pip install -U py-spy`, and in a container allow SYS_PTRACE.")


def _packages() -> Iterator[Check]:
    for name, serves in (
        ("mlflow", "runs without --no-mlflow"),
        ("tensorboard", "TensorBoard's charts"),
        ("xprof", "TensorBoard's timeline"),
        *((it.install[0], f"--framework {name}") for name, it in FRAMEWORKS.items() if name != DEFAULT_FRAMEWORK),
        ("timm", "timm: models"),
        ("transformers", "hf: models"),
    ):
        if version := next(filter(None, map(_version, (name, f"{name}-gpu", f"{name}-cpu"))), None):
            yield Check(name, "ok", version)
        else:
            yield Check(name, "note", f"Not installed. For {serves}, run `pip install {name}`.")


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _compiler() -> Check:
    for name in [os.environ["CXX"]] if os.environ.get("CXX") else ["g++", "clang++"]:
        if path := shutil.which(name):
            return Check("compiler", "ok", path)
    return Check("compiler", "note", "No C++ compiler. For --compile on, install g++ or set CXX.")


def _noise() -> Check:
    busy = psutil.cpu_percent(interval=0.5)
    times = []
    for _ in range(40):
        started = time.perf_counter()
        sum(range(1_000_000))
        times.append(time.perf_counter() - started)
    low, *_, high = statistics.quantiles(times, n=10)
    spread = (high - low) / statistics.median(times)
    detail = f"Other work uses {busy:.0f}% of the CPU, and a fixed loop's time varies by {spread:.0%}."
    if busy > 15 or spread > 0.1:
        return Check("noise", "note", f"{detail} Trust comparisons within one run over single times.")
    return Check("noise", "ok", detail)
