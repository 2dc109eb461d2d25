"""Measure workloads whose answers are known, and hold each figure against the truth."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.result import Result, Run

KNOWN = "profiler_kit_models.known"
PHASE_MS = {"forward": 20, "backward": 30, "update": 10}
MEGABYTES, LOADER_MS = 200, 40
ATTEMPTS = 2
"""Other work on the machine can spoil one attempt. A fault of ours spoils both."""

log = logging.getLogger(__name__)


class Figure(Struct, frozen=True):
    name: str
    status: Literal["ok", "miss", "skipped"]
    measured: str = "-"
    expected: str = "-"


def _near(name: str, measured: float | None, truth: float, unit: str, within: float) -> Figure:
    is_near = measured is not None and abs(measured - truth) <= within * truth
    shown = "-" if measured is None else f"{measured:,.1f} {unit}"
    return Figure(
        name, "ok" if is_near else "miss", shown, f"{truth:,.1f} {unit}{f' ± {within:.0%}' if within else ''}"
    )


@dataclass
class Verifier:
    """`run` and `watch` are the public functions, so that what is checked is what users get."""

    run: Callable[..., Run]
    watch: Callable[..., Run | None]
    folder: str
    device: str | None
    quick: bool

    def __post_init__(self) -> None:
        plan = self.run(f"{KNOWN}:phases", device=self.device, dry_run=True)
        self.device, self.environment = plan.results[0].config.device, plan.environment
        self._on_gpu = self.device != "cpu"
        self._size = {"batch_size": 4096 if self._on_gpu else 256}
        self._width = 2048 if self._on_gpu else 512

    def figures(self) -> Iterator[Figure]:
        checks: dict[str, Callable[[], Iterator[Figure]]] = {
            "phases": self._phases,
            "memory": self._memory,
            "FLOPs and precisions": self._precisions,
            "verdicts": self._verdicts,
            "a slow loader": self._loader,
        }
        for name, check in (checks if self.quick else checks | {"energy": self._energy, "ranks": self._ranks}).items():
            log.info("Checking %s.", name)
            for _ in range(ATTEMPTS):
                try:
                    found = list(check())
                except ProfkitError as error:
                    found = [Figure(name, "miss", error.message, "a result")]
                if all(each.status != "miss" for each in found):
                    break
            yield from found

    def _measure(self, function: str, **options: Any) -> list[Result]:
        usual = {"device": self.device, "mlflow": False, "trace": False, "runs_dir": self.folder, "peak_flops": "1e18"}
        results = self.run(f"{KNOWN}:{function}", **usual | {"peak_bandwidth": "1e18"} | options).results
        for result in results:
            if result.status != "ok" and (result.status != "unsupported" or result is results[0]):
                raise ProfkitError(f"{result.status}: {result.message}")
        return results

    def _products(self, arg: dict[str, Any] | None = None, **options: Any) -> list[Result]:
        return self._measure("products", arg={"width": self._width, **(arg or {})}, **self._size, **options)

    def _phases(self) -> Iterator[Figure]:
        (result,) = self._measure("phases", arg={"ms": [list(PHASE_MS.values())]}, steps=15, warmup=3, trace=True)
        timed, traced = result.phase_ms or {}, result.analysis
        for phase, ms in PHASE_MS.items():
            yield _near(f"{phase} of known length", timed.get(phase), ms, "ms", 0.1)
        in_trace = (traced.phase_device_ms or traced.phase_ms) if traced else {}
        for phase in PHASE_MS:
            yield _near(f"{phase} in the trace", in_trace.get(phase), timed.get(phase) or 0.0, "ms", 0.2)
        yield _against_the_wall_clock(result, "step against the wall clock")

    def _memory(self) -> Iterator[Figure]:
        arg = {"ms": [[1, 1, 1]], "megabytes": [0, MEGABYTES]}
        less, more = self._measure("phases", arg=arg, steps=3, warmup=1, rounds=1)
        for name, peaks, within in (
            ("peak memory", [each.peak_memory_bytes for each in (less, more)], 0.05),
            ("tensors", [each.tensor_memory and each.tensor_memory.peak_bytes for each in (less, more)], 0.01),
        ):
            if name == "peak memory" and self.device == "mps":
                yield Figure(f"known allocation, in {name}", "skipped", "MPS takes whole heaps")
                continue
            added = (peaks[1] - peaks[0]) / 1e6 if peaks[0] and peaks[1] else None
            yield _near(f"known allocation, in {name}", added, MEGABYTES, "MB", within)

    def _precisions(self) -> Iterator[Figure]:
        wanted = ["fp32", "bf16", *(["fp16"] if self._on_gpu else [])]
        plain, *others = self._products(precision=wanted, steps=3, rounds=1, warmup=None if self._on_gpu else 1)
        flops = 10 * 3 * 2 * self._size["batch_size"] * self._width**2
        yield _near("known FLOP count", plain.flops_per_step and plain.flops_per_step / 1e6, flops / 1e6, "MFLOP", 0)
        for result in others:
            name, dtype = f"{result.config.precision} takes effect", result.config.dtype
            if result.status == "unsupported":
                yield Figure(name, "skipped", "not on this device")
                continue
            ran = ", ".join(result.applied.get("dtypes", {}))
            said = f"{ran}, {'correct' if result.numerics and result.numerics.ok else 'not shown correct'}"
            yield Figure(name, "ok" if said == f"{dtype}, correct" else "miss", said, f"{dtype}, correct")

    def _verdicts(self) -> Iterator[Figure]:
        arg = {"percent": [100, 100, 120]}
        # Real arithmetic needs time to show through a machine's noise.
        base, same, more = (
            self._measure("phases", arg=arg, steps=3, warmup=1) if self.quick else self._products(arg, time=8)
        )
        if not self.quick:
            yield _against_the_wall_clock(base, "real work against the wall clock")
        for name, found, truth in (
            ("identical pair", same.comparison, 1.0),
            ("20% more work", more.comparison, 1 / 1.2),
        ):
            if not (found and found.low and found.high):
                raise ProfkitError("no interval")
            # A 95% interval misses now and then, though not by much. Some of a step does not grow with its layers.
            holds = found.low / 1.03 <= truth <= found.high * 1.03 and (truth == 1 or found.verdict == "slower")
            said = f"{found.low:.2f}-{found.high:.2f}x, {found.verdict}"
            yield Figure(name, "ok" if holds else "miss", said, f"{truth:.2f}x{'' if truth == 1 else ', slower'}")

    def _loader(self) -> Iterator[Figure]:
        how = {"module": True, "mlflow": False, "trace": False, "runs_dir": self.folder}
        run = self.watch(KNOWN, [self.device, LOADER_MS], peak_flops="1e18", peak_bandwidth="1e18", **how)
        waited_ms = (run.results[0].phase_ms or {}).get("data") if run else None
        yield _near("loader's delay, under watch", waited_ms, LOADER_MS, "ms", 0.1)

    def _energy(self) -> Iterator[Figure]:
        result = self._products(time=8)[0] if self._on_gpu else None
        if result and (gpu := result.gpu) and gpu.power_w and gpu.energy_j_per_sample and result.samples_per_s:
            yield _near("energy against power", gpu.energy_j_per_sample * result.samples_per_s, gpu.power_w, "W", 0.25)
        else:
            yield Figure("energy against power", "skipped", "no energy counter")

    def _ranks(self) -> Iterator[Figure]:
        first = int((self.device or "").partition(":")[2] or 0)
        if (len(self.environment["gpus"]) - first if self._on_gpu else self.environment["cores"]) < 2:
            yield Figure("two ranks", "skipped", "one device")
            return
        (result,) = self._measure("phases", ranks=2, batch_size=6, threads=1, steps=15, warmup=3)
        yield _near("two ranks' throughput", result.samples_per_s, 2 * 6 * 1000 / sum(PHASE_MS.values()), "/s", 0.15)


def _against_the_wall_clock(result: Result, name: str) -> Figure:
    """Each block of steps also lies between two readings of the host's clock, with the device drained."""
    blocks = blocks_of(result)
    wall_ms = sum(1000 * each.wall_s * each.steps / (each.lead_steps + each.steps) for each in blocks)
    steps = sum(each.steps for each in blocks)
    return _near(name, sum(sum(each.step_ms()) for each in blocks) / steps, wall_ms / steps, "ms", 0.05)
