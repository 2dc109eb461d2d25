"""Which settings can matter for a baseline on its device, and how much each may give."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from profiler_kit.analysis.findings.mistakes import anomaly_cost, clean_up_costs
from profiler_kit.analysis.summary import Summary, blocks_of, page_fault_ms, summarize
from profiler_kit.core import allocators
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.measurement import DATA, EMPTY_CACHE, EPOCH_START, GC_COLLECT, Measurement
from profiler_kit.core.search import Setting, Tuning
from profiler_kit.measure.traits import traits_of

GIVEN = 0.1
"""What is expected of a value that the user named, where nothing else is known."""

PAGEABLE_BYTES_PER_MS = 8e6
"""About what a copy from pageable memory to a GPU reaches."""

LEAST_LEFT = 0.01
"""Of the step, once its known costs are gone. They were measured apart, and may add up to all of it."""

Found = Iterator[tuple[str, Any, float]]
Weigh = Callable[[float], float]


class Cpu(NamedTuple):
    cores: int
    has_bf16: bool
    """Whether its CPU has. Without that, bf16 takes many times longer than fp32."""

    allocators: list[str]


def settings_to_try(
    baseline: Measurement, machine: Cpu, tuning: Tuning, weight_ranks: list[int] | None = None
) -> list[Setting]:
    """None of them changes what is trained, unless the user gave it. `weight_ranks` are a script's, if known."""
    summary = summarize(baseline)
    waste = _waste(baseline, summary) if traits_of(baseline.config).shows_mistakes else {}
    known = [*waste.values(), share(summary, DATA) * (baseline.facts.loader.num_workers is not None)]

    def weigh(part: float) -> float:
        """A share of the step, as it will be once the search has taken out the larger costs, which hide it."""
        return min(0.99, part / max(LEAST_LEFT, 1 - sum(each for each in known if each > part)))

    computing = 1 - share(summary, DATA)
    found = [*_workers(baseline, summary, machine, weigh), *_allocators(baseline, summary, machine, weigh)]
    found += [(name, value, gain * computing) for name, value, gain in _threads(baseline, machine)]
    if baseline.config.framework == DEFAULT_FRAMEWORK or traits_of(baseline.config).sets_any_framework:
        in_model = [*_precisions(baseline, machine), *_convolutions(baseline, weight_ranks), *_compilers(baseline)]
        in_model += _kernels(baseline)
        found += [(name, value, gain * computing) for name, value, gain in in_model]
        found += _optimizer(baseline, summary, weigh)
        if traits_of(baseline.config).shows_mistakes:
            found += [*_without_waste(baseline, waste, weigh), *_loading(baseline, summary, weigh)]
            found += [*_pinning(baseline, summary, weigh), *_eager_attention(baseline, summary, weigh)]
    # profkit never undoes a script's own choice, so another value would have no effect.
    held = {*tuning.given, *(baseline.facts.in_use or []), *(["precision"] if tuning.exact else [])}
    expected = {(name, repr(value)): gain for name, value, gain in found}
    found = [each for each in found if each[0] not in held]
    found += [(name, x, expected.get((name, repr(x)), GIVEN)) for name, values in tuning.given.items() for x in values]
    settings = [Setting(name=name, value=value, expected=gain) for name, value, gain in found]
    if baseline.config.device.startswith("cuda") and {"bfloat16", "float16"}.isdisjoint(
        baseline.facts.operators.dtypes or ()
    ):
        for setting in settings:
            setting.needs_16_bits = setting.name == "attention" and setting.value in ("cudnn", "flash")
    settings.sort(key=lambda setting: -setting.expected)
    _leave_cores_to_workers(settings, machine.cores // baseline.config.ranks)
    return settings


def _leave_cores_to_workers(settings: list[Setting], cores: int) -> None:
    """An operator waits for its slowest thread, so a worker that takes one thread's core can cost all that it gains."""
    threads = cores // 2
    if any((each.name, each.value) == ("threads", threads) for each in settings):
        fitting = [each for each in settings if each.name == "workers" and 0 < (each.value or 0) <= cores - threads]
        for each in fitting[:1]:
            each.with_threads = threads


def share(summary: Summary, phase: str) -> float:
    return min(0.99, ((summary.phase_ms or {}).get(phase) or 0.0) / (summary.typical_ms or 1.0))


def _loader_shares(baseline: Measurement, summary: Summary, weigh: Weigh) -> tuple[float, float]:
    """Of the step: starting the workers in each epoch, and the rest of the wait for data."""
    facts, step_ms, waiting = baseline.facts, summary.typical_ms or 1.0, share(summary, DATA)
    if not facts.loader.num_workers:
        return 0.0, weigh(waiting)
    timed_ms = summary.phase_parts_ms.get(DATA, {}).get(EPOCH_START, 0.0)
    starting = 0.0 if facts.loader.persistent_workers else max(facts.epoch_start_ms_per_step(), timed_ms) / step_ms
    scale = weigh(waiting) / waiting if waiting else 1.0  # The start is a part of that cost, and not hidden by it.
    return starting * scale, max(0.0, waiting - timed_ms / step_ms) * scale


def _workers(baseline: Measurement, summary: Summary, machine: Cpu, weigh: Weigh) -> Found:
    own, (starting, waiting) = baseline.facts.loader.num_workers, _loader_shares(baseline, summary, weigh)
    if own is None or baseline.config.framework != DEFAULT_FRAMEWORK or (not own and waiting < 0.01):
        return
    # Workers that take longer to start than the step waits for them afterwards may cost more than they hide.
    if starting > max(0.05, waiting / 2):
        yield "workers", 0, math.log1p(starting)
    cores = max(1, machine.cores // baseline.config.ranks)
    # Reads from a disk or a network need no core, so a small machine may gain from more workers than it has cores.
    counts = [2**power for power in range(7) if own < 2**power <= max(8, cores)]
    # With room to spare, since the search will make the rest of the step faster too. But far more workers than
    # cores are slow to start, so they wait until fewer have helped.
    enough = min(3 * (own or waiting) / (1 - waiting), 2.1 * cores)
    counts.sort(key=lambda count: abs(math.log(count / max(1.0, enough))))
    for place, count in enumerate(counts[: 4 if waiting > 0.05 else 1]):
        yield "workers", count, -math.log(1 - waiting) / 4**place


def _loading(baseline: Measurement, summary: Summary, weigh: Weigh) -> Found:
    """What else may help a script's loader, which has workers already."""
    facts, (starting, waiting) = baseline.facts, _loader_shares(baseline, summary, weigh)
    if not facts.loader.num_workers:
        return
    if starting > 0.01:
        yield "persistent_workers", "on", math.log1p(starting)
    # A longer queue evens out uneven batches, and cannot help workers that are too slow on average.
    if 0.02 < waiting < 0.5:
        yield "prefetch_factor", 4 * (facts.loader.prefetch_factor or 2), waiting / 4
    # OpenCV's threads take cores from the other workers, and on a CPU from the model.
    if (facts.mistakes.opencv_threads or 0) > 1 and (waiting > 0.02 or baseline.config.device == "cpu"):
        yield "opencv_threads", 0, 0.03 + waiting / 4


def _pinning(baseline: Measurement, summary: Summary, weigh: Weigh) -> Found:
    facts = baseline.facts
    if not (copies := facts.mistakes.copies_to_gpu) or facts.loader.num_workers is None:
        return
    copying = weigh(copies.pageable_bytes / PAGEABLE_BYTES_PER_MS / (summary.typical_ms or 1.0))
    # The host runs ahead of the GPU only if nothing else in the step waits, as `.item()` does.
    waits_only_to_copy = copies.blocking >= max(1, sum(each.count for each in facts.mistakes.gpu_waits or ()))
    if (gain := copying * (not facts.loader.pin_memory) + 0.05 * waits_only_to_copy) > 0.01:
        yield "pin_memory", "on", math.log1p(gain)


def _eager_attention(baseline: Measurement, summary: Summary, weigh: Weigh) -> Found:
    found = baseline.facts.mistakes.written_attention
    if found and found.library == "transformers":
        # The kernel was timed only three times, which may make it look no better.
        saved = weigh(max(found.written_ms - found.kernel_ms, found.written_ms / 4) / (summary.typical_ms or 1.0))
        yield from [("attention", "sdpa", math.log1p(saved))] if saved > 0.01 else []


def _kernels(baseline: Measurement) -> Found:
    ran = baseline.facts.operators.attention_kernels
    if ran and baseline.config.device.startswith("cuda"):
        yield from (("attention", name, gain) for name, gain in (("cudnn", 0.05), ("flash", 0.02)) if {*ran} != {name})


def _waste(baseline: Measurement, summary: Summary) -> dict[str, float]:
    """The shares of the step that a script spends for nothing, by the setting that takes each out."""
    shares = {name: clean_up_costs(baseline, name)[1] for name in (GC_COLLECT, EMPTY_CACHE)}
    shares["anomaly_detection"] = anomaly_cost(baseline, summary)[1]
    blocks = blocks_of(baseline)
    shares["gc_freeze"] = sum(x.collecting_ms or 0.0 for x in blocks) / (1000 * sum(x.wall_s for x in blocks) or 1.0)
    return shares


def _without_waste(baseline: Measurement, waste: dict[str, float], weigh: Weigh) -> Found:
    shares = {name: weigh(part) for name, part in waste.items()}
    # On a GPU, most of what it costs comes later, when the memory is fetched again. The call may show no time.
    is_in_loop = shares[EMPTY_CACHE] or clean_up_costs(baseline, EMPTY_CACHE)[2]
    shares[EMPTY_CACHE] += 0.05 if is_in_loop and baseline.config.device != "cpu" else 0.0
    shares["deterministic_fill"] = 0.1 if baseline.facts.mistakes.fills_new_tensors else 0.0
    for name, part in shares.items():
        if part > 0.01:
            yield name, "on" if name == "gc_freeze" else "off", -math.log(1 - min(0.99, part))


def _allocators(baseline: Measurement, summary: Summary, machine: Cpu, weigh: Weigh) -> Found:
    faulting = weigh(page_fault_ms(summary) / (summary.typical_ms or 1.0))
    for name in machine.allocators:
        if name == baseline.environment.get("allocator"):
            continue
        if faulting > 0.01:
            yield "allocator", name, (faulting + 0.03) * {"tcmalloc": 1.0, allocators.RETAIN: 0.5}.get(name, 0.1)
        elif baseline.config.device == "cpu" and name == "tcmalloc":
            yield "allocator", name, 0.02


def _threads(baseline: Measurement, machine: Cpu) -> Found:
    config = baseline.config
    own, cores = config.threads or baseline.facts.threads, max(1, machine.cores // config.ranks)
    if config.device == "cpu" and own:
        for count in sorted({cores, cores // 2, cores // 4} - {0, own}):
            yield "threads", count, 0.3 if own < count else 0.03


def _precisions(baseline: Measurement, machine: Cpu) -> Found:
    config = baseline.config
    if config.device.startswith("cuda"):
        yield from (("precision", "bf16", 0.4), ("precision", "fp16", 0.1))
        if baseline.facts.switches.get("matmul_precision", "highest") == "highest":
            yield "precision", "tf32", 0.2
    elif config.device == "mps":
        yield from (("precision", "bf16", 0.1), ("precision", "fp16", 0.1))
    elif machine.has_bf16:
        yield "precision", "bf16", 0.3


def _convolutions(baseline: Measurement, weight_ranks: list[int] | None) -> Found:
    config, rank = baseline.config, max(weight_ranks or [4])
    if not traits_of(config).counts_layouts:  # A generator's first input is no image.
        likely = 1.0 if any(len(shape) in (4, 5) for shape in baseline.input_shapes) else 0.1 * (rank > 2)
        likely *= not baseline.tokens_per_step
    else:
        likely = float(bool(baseline.facts.operators.layouts))
    if not likely:
        return
    other = "channels_first" if config.memory_format == "channels_last" else "channels_last"
    if rank > 3:
        yield "memory_format", other, 0.15 * likely
    if config.device.startswith("cuda") and baseline.facts.switches.get("cudnn.benchmark") is False:
        yield "set.cudnn.benchmark", True, 0.06 * likely


def _compilers(baseline: Measurement) -> Found:
    config = baseline.config
    expected = {"on": 0.2, "xla": 0.2}
    if config.device.startswith("cuda"):
        expected |= {"reduce-overhead": 0.15, "max-autotune": 0.02}
    for mode in FRAMEWORKS[config.framework].compile_modes:
        if mode in expected and mode != config.compile:
            yield "compile", mode, expected[mode]


def _optimizer(baseline: Measurement, summary: Summary, weigh: Weigh) -> Found:
    is_plain = baseline.config.framework == DEFAULT_FRAMEWORK and not baseline.facts.fused
    if is_plain and (updating := weigh(share(summary, "update"))) > 0.01:
        yield "optimizer", "fused", 0.6 * updating
