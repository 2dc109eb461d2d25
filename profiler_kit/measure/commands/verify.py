"""Measure workloads whose answers are known, and hold each figure against the truth."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from profiler_kit.analysis.summary import blocks_of
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.memory import Prediction, Predictions
from profiler_kit.core.result import Result, Run

KNOWN, KNOWN_SCRIPT = "profiler_kit_models.known", "profiler_kit_models.known_script"
PHASE_MS = {"forward": 20, "backward": 30, "update": 10}
MEGABYTES, LOADER_MS = 200, 40
SCRIPT_HOST_MS, SCRIPT_DEVICE_MS = 100, 200
LAUNCH_BOUND_MS = 20
"""A GPU that takes a step of small products in less mostly waits for the host, and is given large ones."""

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
    """`run`, `watch` and `memory` are the public functions, so that what is checked is what users get."""

    run: Callable[..., Run]
    watch: Callable[..., Run | None]
    memory: Callable[..., Predictions]
    folder: str
    device: str | None
    quick: bool

    def __post_init__(self) -> None:
        plan = self.run(f"{KNOWN}:phases", device=self.device, dry_run=True)
        self.device, self.environment = plan.results[0].config.device, plan.environment
        self._on_gpu = self.device != "cpu"
        self._on_cuda = self.device.startswith("cuda")
        self._usual = {"mlflow": False, "trace": False, "runs_dir": self.folder}
        self._usual |= {"peak_flops": "1e18", "peak_bandwidth": "1e18"}

    def checks(self) -> dict[str, Callable[[], Iterator[Figure]]]:
        quick = {
            "phases": self._phases,
            "memory": self._memory,
            "FLOPs and precisions": self._precisions,
            "verdicts": self._verdicts,
            "a slow loader": self._loader,
        }
        rest = {
            "a script's trial": self._script,
            "a compiled step": self._compiled,
            "a CUDA graph": self._graph,
            "a memory prediction": self._prediction,
            "energy": self._energy,
            "ranks": self._ranks,
        }
        return quick if self.quick else quick | rest

    def figures(self) -> Iterator[Figure]:
        for name, check in self.checks().items():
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
        return _succeeded(self.run(f"{KNOWN}:{function}", device=self.device, **self._usual | options))

    @cached_property
    def _size(self) -> tuple[int, int]:
        """The batch size and the width of the products."""
        if self._on_gpu:
            step_ms = self._measure("products", batch_size=256, steps=3, warmup=1)[0].step_ms
            if step_ms and step_ms.median < LAUNCH_BOUND_MS:
                return 4096, 2048
        return 256, 512

    def _products(self, arg: dict[str, Any] | None = None, **options: Any) -> list[Result]:
        batch_size, width = self._size
        return self._measure("products", arg={"width": width, **(arg or {})}, batch_size=batch_size, **options)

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
        name = "known allocation, in peak memory"
        if self.device == "mps":
            yield Figure(name, "skipped", "MPS takes whole heaps")
        else:
            yield _near(name, _added_mb(less.peak_memory_bytes, more.peak_memory_bytes), MEGABYTES, "MB", 0.05)
        added_mb = _added_mb(_tensor_bytes(less), _tensor_bytes(more))
        yield _near("known allocation, in tensors", added_mb, MEGABYTES, "MB", 0.01)

    def _precisions(self) -> Iterator[Figure]:
        wanted = ["fp32", "bf16", *(["fp16"] if self._on_gpu else [])]
        plain, *others = self._products(precision=wanted, steps=3, rounds=1, warmup=None if self._on_gpu else 1)
        flops = 10 * 3 * 2 * self._size[0] * self._size[1] ** 2
        yield _near("known FLOP count", plain.flops_per_step and plain.flops_per_step / 1e6, flops / 1e6, "MFLOP", 0)
        for result in others:
            name, dtype = f"{result.config.precision} takes effect", result.config.dtype
            if result.status == "unsupported":
                yield Figure(name, "skipped", "not on this device")
                continue
            ran, correct = list(result.facts.operators.dtypes or {}), result.numerics and result.numerics.ok
            said = f"{', '.join(ran)}, {'correct' if correct else 'not shown correct'}"
            yield Figure(name, "ok" if ran == [dtype] and correct else "miss", said, f"{dtype}, correct")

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
        run = self.watch(KNOWN_SCRIPT, [self.device, "--load-ms", LOADER_MS], module=True, **self._usual)
        waited_ms = (run.results[0].phase_ms or {}).get("data") if run else None
        yield _near("loader's delay, under watch", waited_ms, LOADER_MS, "ms", 0.1)

    @cached_property
    def _has_sandbox(self) -> bool:
        try:
            self.run(script=KNOWN_SCRIPT, module=True, dry_run=True)
        except ProfkitError:
            return False
        return True

    def _trial(self, *arguments: object) -> Result:
        """Its steps are few, so that one which starts on an idle device would show."""
        how = {"module": True, "allow_writes": not self._has_sandbox, "steps": 2} | self._usual
        return _succeeded(self.run(script=KNOWN_SCRIPT, arguments=[self.device, *arguments], **how))[0]

    def _script(self) -> Iterator[Figure]:
        file, name = Path(self.folder, "checkpoint"), "a script's trial in the sandbox"
        step_ms = self._trial("--load-ms", SCRIPT_HOST_MS, "--device-ms", SCRIPT_DEVICE_MS, "--write", file).step_ms
        if self._has_sandbox:
            said = "a file written" if file.exists() else "no file written"
            yield Figure(name, "miss" if file.exists() else "ok", said, "no file written")
        else:
            yield Figure(name, "skipped", "no sandbox here")
        mean_ms = step_ms.mean if step_ms else None
        if self._on_cuda:
            yield _near("host and device overlap", mean_ms, SCRIPT_DEVICE_MS, "ms", 0.1)
        else:
            yield _near("a script's step", mean_ms, SCRIPT_HOST_MS + SCRIPT_DEVICE_MS, "ms", 0.1)

    def _compiled(self) -> Iterator[Figure]:
        modes = ["off", "on", *(["reduce-overhead"] if self._on_cuda else [])]
        for result in self._measure("products", arg={"width": 64}, compile=modes, steps=3, warmup=3, rounds=1)[1:]:
            name = f"--compile {result.config.compile} takes effect"
            if result.status == "unsupported":
                yield Figure(name, "skipped", "no compiler")
                continue
            whole = result.facts.compiler.graphs and not result.facts.compiler.cuda_graphs_skipped
            correct = result.numerics and result.numerics.ok
            said = f"{'compiled' if whole else 'not compiled'}, {'correct' if correct else 'not shown correct'}"
            yield Figure(name, "ok" if whole and correct else "miss", said, "compiled, correct")

    def _graph(self) -> Iterator[Figure]:
        if not self._on_cuda:
            yield Figure("a CUDA graph", "skipped", "not on this device")
            return
        result = self._trial("--device-ms", SCRIPT_DEVICE_MS, "--graph-megabytes", MEGABYTES)
        yield _near(
            "a CUDA graph's replay", result.step_ms.mean if result.step_ms else None, SCRIPT_DEVICE_MS, "ms", 0.1
        )
        peak_bytes = result.peak_memory_bytes
        yield _near("a CUDA graph's memory", peak_bytes and peak_bytes / 1e6, MEGABYTES, "MB", 0.05)

    def _prediction(self) -> Iterator[Figure]:
        """Of what a larger batch adds, which leaves out the fixed workspaces of the device's libraries."""
        options: dict[str, Any] = {"arg": {"width": 64, "input_gradient": False}, "batch_size": [4096, 16384]}
        predicted = self.memory(f"{KNOWN}:products", device=self.device, **options).results
        measured = self._measure("products", steps=1, warmup=1, rounds=1, **options)
        # Only CUDA's allocator tells its peak. Elsewhere, the tensors of a real step stand in.
        truth = _added_mb(*[x.peak_memory_bytes if self._on_cuda else _tensor_bytes(x) for x in measured])
        yield _near("predicted memory", _added_mb(*map(_tensor_bytes, predicted)), truth or 0.0, "MB", 0.05)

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


def _succeeded(run: Run) -> list[Result]:
    for result in run.results:
        if result.status != "ok" and (result.status != "unsupported" or result is run.results[0]):
            raise ProfkitError(f"{result.status}: {result.message}")
    return run.results


def _added_mb(before_bytes: int | None, after_bytes: int | None) -> float | None:
    return (after_bytes - before_bytes) / 1e6 if before_bytes and after_bytes else None


def _tensor_bytes(result: Result | Prediction) -> int | None:
    return result.tensor_memory.peak_bytes if result.tensor_memory else None


def _against_the_wall_clock(result: Result, name: str) -> Figure:
    """Each block of steps also lies between two readings of the host's clock, with the device drained."""
    blocks = blocks_of(result)
    wall_ms = sum(1000 * each.wall_s * each.steps / (each.lead_steps + each.steps) for each in blocks)
    steps = sum(each.steps for each in blocks)
    return _near(name, sum(sum(each.step_ms()) for each in blocks) / steps, wall_ms / steps, "ms", 0.05)
