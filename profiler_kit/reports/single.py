"""What to say about one config."""

from collections.abc import Iterable, Sequence

from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.config import UNKNOWN, Config, label_of, spell
from profiler_kit.core.explanations import Explanation
from profiler_kit.core.launch_env import ARGV
from profiler_kit.core.measurement import COMMUNICATION, DATA, OTHER, PHASES, POWER_CAP, WHOLE_STEP
from profiler_kit.core.result import Result
from profiler_kit.reports import headlines, lines, memory as tensors, trace_report, trace_tables, wall_time
from profiler_kit.reports.document import ALWAYS, VERBOSE, Bar, KeyValues, Paragraph, Part, Table, as_detail, first_rows
from profiler_kit.reports.text import DASH, duration, figure, joined, percent, scaled

TOP = 5
WORTH_DIVIDING = 0.02
MAX_RANKS = 8
MUCH_SLOWER = 1.25
LEVELS = {
    "Throughput": 2, "Peak memory": 2, "Scaling": 2, "Training": 3, "MFU": 4, "GPU": 4, "Rare costs": 4,
    **dict.fromkeys(("Spread", "Compute", "First step", "Host time", "CPU", "Nodes", "Tracing"), VERBOSE),
}  # fmt: skip
"""The facts that are details. Any other is always printed."""


def settings_line(config: Config, leave_out: list[str], input_shapes: Iterable[Sequence[int]] = ()) -> str:
    """The settings in words, less those named. The usual layout is named only for inputs that have one."""
    if config.memory_format == "channels_first" and not any(len(shape) >= 4 for shape in input_shapes):
        leave_out = [*leave_out, "memory_format"]
    words: dict[str, object] = {}
    # The settings that are no axes, each after the axis that it belongs to.
    after: dict[str, dict[str, object]] = {
        "framework": {"inference": "inference" if config.inference else "training"},
        "batch_size": {"input_shape": config.input_shape and f"input {spell('', config.input_shape)}"},
        "precision": {"loss_scaling": config.loss_scaling is False and "no loss scaling"},
    }
    for name, axis in AXES.items():
        value = getattr(config, name)
        words[name] = axis.heading(config) if axis.heading else value is not None and label_of(name, value)
        if value == AS_IS or (config.script and value == UNKNOWN):
            words[name] = None
        words |= after.get(name, {})
    if config.framework == UNKNOWN and not config.script:
        words = {"inference": "training", "batch_size": words["batch_size"]}
    words |= {name: label_of(name, value) for name, value in config.settings().items() if "." in name}
    words.pop(f"arg.{ARGV}", None)
    text = ""
    for name, word in words.items():
        if word and name not in ("model", *leave_out) and word != UNKNOWN:
            separator = " " if name in ("device", "ranks") else ", "  # Those two begin with "on".
            text += f"{separator if text else ''}{word}"
    return text


def figures(result: Result) -> list[Part]:
    if not (step_ms := result.step_time_ms):
        return []
    kind = "mean" if result.averaged else "median"
    count = f"{result.timed_steps:,} step{'s' * (result.timed_steps != 1)}"
    said = [("Step time", f"{headlines.step_and_cost(result)} ({kind} of {count})"), ("Spread", _spread(result))]
    said += facts(result)
    levels = LEVELS | ({"First step": ALWAYS} if result.compile_s else {})
    levels |= {"Rare costs": ALWAYS} if any((each.share or 0) >= 0.05 for each in wall_time.rare_costs(result)) else {}
    rows: list[list[str | Bar]] = [
        [name, duration(ms), percent(ms / step_ms), Bar(ms / step_ms)] for name, ms in headlines.phases(result).items()
    ]
    title = "Phase, estimated" if result.phase_estimate else "Phase"
    return [
        KeyValues(said, detail=[levels.get(name, ALWAYS) for name, _ in said]),
        *([Table([title, "Time", "Share", ""], rows, "lrrl")] if rows else []),
    ]


def details(result: Result) -> list[Part]:
    """What lies within the phases. One screen has only that of the phase that dominates."""
    if not result.step_ms:
        return []
    in_model = headlines.dominant(headlines.phases(result)) == headlines.PASSES
    traced = _traced(result.analysis.exposed()) if result.analysis else []
    return [
        *as_detail(1 if any(each.code == "straggler" for each in result.findings) else 5, ranks(result)),
        *lines.table(result, TOP, narrow=True),
        *phase_parts(result),
        *as_detail(ALWAYS if in_model and not result.lines else VERBOSE, traced),
        *as_detail(VERBOSE, tensor_memory(result, 3)),
    ]


def tensor_memory(result: Result, top: int) -> list[Part]:
    if not (found := result.tensor_memory):
        return []
    why = result.unavailable.get("tensor_memory")
    return [*tensors.split(found), *tensors.holders(found, top), *([Paragraph(why, quiet=True)] if why else [])]


def mfu_line(result: Result) -> str:
    if not (result.mfu and (peak := result.peak)):
        return f"{DASH} ({why.rstrip('.')})" if (why := result.unavailable.get("mfu")) else ""
    source = {"datasheet": "the datasheet's", "measured": "the measured", "given": "your"}[peak.source]
    share = f"{'at least ' if result.flops_left_out else ''}{percent(result.mfu)}"
    return f"{share} of {source} peak, {scaled(peak.flops_per_s, 'FLOP/s')} in {peak.precision}"


def phase_parts(result: Result) -> list[Part]:
    """A line for each of a script's models, and for what fills `data` and `other`."""
    parts, step_ms, tables = result.corrected().phase_parts_ms, result.step_time_ms or 1.0, list[Part]()
    dominant = headlines.dominant(headlines.phases(result))
    passes = [phase for phase in parts if phase not in (DATA, OTHER)]
    if names := dict.fromkeys(name for phase in passes for name in parts[phase]):
        rows: list[list[str | Bar]] = [[name, *(duration(parts[x].get(name)) for x in passes)] for name in names]
        level = 4 if dominant == headlines.PASSES else VERBOSE
        tables.append(Table(["Model", *map(phase_title, passes)], rows, "w" + "r" * len(passes), detail=level))
    for phase in (DATA,) if result.lines else (DATA, OTHER):
        if sum(parts.get(phase, {}).values()) >= WORTH_DIVIDING * step_ms:
            level = (5 if result.lines else 3) if phase in dominant else VERBOSE
            rows = [[name, duration(ms), percent(ms / step_ms)] for name, ms in parts[phase].items()]
            tables.append(
                Table(
                    [f"In {phase}{', sampled' if phase == OTHER else ''}", "Time", "Share"], rows, "wrr", detail=level
                )
            )
    return tables


def step_line(result: Result) -> str:
    if result.step_ms is None:
        return DASH
    step = duration(result.step_time_ms)
    if step != duration(result.typical_ms):
        return f"{step}, corrected for the machine's drift. The raw steps: {_spread(result)}"
    return f"{step}, the {'mean' if result.averaged else 'median'} of {result.timed_steps:,}: {_spread(result)}"


def _spread(result: Result) -> str:
    step = result.step_ms
    assert step
    return joined(
        [f"median {duration(step.median)}, mean {duration(step.mean)}", step.p95 and f"p95 {duration(step.p95)}"]
    )


def ranks(result: Result) -> list[Part]:
    """Each rank's mean step. Of many, the ones that work longest."""
    if len(result.ranks) < 2:
        return []
    phases = [name for name in (*PHASES, WHOLE_STEP) if any(name in rank.phase_ms for rank in result.ranks)]
    working = sorted(result.corrected().ranks, key=lambda rank: rank.phase_ms.get(COMMUNICATION, 0.0) - rank.step_ms)
    several_hosts = len({rank.host for rank in result.ranks}) > 1
    rows: list[list[str | Bar]] = [
        [
            joined([str(rank.rank), several_hosts and rank.host], " on "),
            figure(rank.step_ms),
            *(figure(rank.phase_ms.get(name)) for name in phases),
        ]
        for rank in sorted(working[:MAX_RANKS], key=lambda rank: rank.rank)
    ]
    title = "Rank" if len(rows) == len(working) else f"Slowest of {len(working)}"
    return [Table([title, "Mean ms", *map(phase_title, phases)], rows, "w" + "r" * (1 + len(phases)))]


def phase_title(name: str) -> str:
    return {COMMUNICATION: "Comm.", WHOLE_STEP: "Compute"}.get(name, name.capitalize())


def facts(result: Result) -> list[tuple[str, str]]:
    result = result.corrected()
    throughput = [
        result.samples_per_s and f"{figure(result.samples_per_s)} samples/s",
        result.tokens_per_s and f"{figure(result.tokens_per_s)} tokens/s",
        result.padding and result.padding.share and f"{figure(result.real_tokens_per_s)} of them not padding",
    ]
    on_cpu = result.config.device in ("cpu", UNKNOWN)
    kind = "of RAM" if on_cpu else "allocated on the GPU"
    if result.totals:
        kind += " before tracing" if result.trace else " during the loop"
    elif on_cpu:
        kind += " for the whole process"
    held = result.tensor_memory.peak_bytes if result.tensor_memory and on_cpu and not result.totals else None
    memory = [
        result.peak_memory_bytes and f"{scaled(result.peak_memory_bytes, 'B')} {kind}",
        held and f"{scaled(held, 'B')} of it tensors",
        result.peak_reserved_bytes and f"{scaled(result.peak_reserved_bytes, 'B')} reserved",
        result.run_memory_bytes and f"{scaled(result.run_memory_bytes, 'B')} over the whole run",
        result.workers_memory_bytes and f"and {scaled(result.workers_memory_bytes, 'B')} in the loader's workers",
    ]
    compute = [
        result.flops_per_s and f"{'at least ' if result.flops_left_out else ''}{scaled(result.flops_per_s, 'FLOP/s')}",
        result.flops_per_step
        and f"{scaled(result.flops_per_step, 'FLOP')} a step{' on average' * bool(result.largest_input_shapes)}",
        _parameters(result),
    ]
    first = [duration(result.first_step_ms), result.compile_s and f"of which {compile_time(result)} compiling"]
    cpu = [
        result.cpu_cores_used and f"{result.cpu_cores_used:.1f} cores busy",
        (faults := result.page_faults_per_step) is not None
        and f"{faults:,.0f} page faults and {duration(result.system_ms_per_step)} in the kernel a step",
    ]
    host = [f"{name} {duration(ms)}" for name, ms in (result.host_phase_ms or {}).items()]
    rows = [
        ("Phases", estimate_line(result)),
        *wall_time.rows(result),
        ("Throughput", joined(throughput) + (" over all ranks" if result.ranks and result.samples_per_s else "")),
        ("Accumulation", f"{count} batches a step" if (count := result.facts.accumulation) else ""),
        (
            "Skipped",
            f"{count:,} update{'s' * (count > 1)}, after an overflow" if (count := result.updates_skipped) else "",
        ),
        ("Scaling", scaling_line(result)),
        ("Peak memory", joined(memory)),
        ("Compute", joined(compute)),
        ("MFU", mfu_line(result)),
        ("First step", joined(first)),
        ("Host time", joined(host)),
        ("CPU", joined(cpu)),
        ("GPU", gpu_line(result)),
        ("Nodes", joined(result.nodes)),
        ("Tracing", trace_report.slowdown(result.analysis) if result.analysis else ""),
    ]
    return [row for row in rows if row[1]]


def _parameters(result: Result) -> str:
    held, trained = result.parameters, result.trained_parameters
    if not trained or trained == held:
        return f"{scaled(held, '')} parameters" if held else ""
    rest = f" of {scaled(held, '')}" if held and held > trained else ""
    return f"{scaled(trained, '')}{rest} parameters train"


def estimate_line(result: Result) -> str:
    if not (found := result.phase_estimate) or not any((result.phase_ms or {}).values()):
        return ""
    if result.totals:
        return f"estimated from the trace, whose parts came to {found.sum_over_step:.2f}x the compiled call"
    return f"estimated in a separate pass, where the parts came to {found.sum_over_step:.2f}x the whole step"


def scaling_line(result: Result) -> str:
    waiting = result.corrected().exposed_communication_ms
    return joined(
        [
            result.scaling_efficiency and f"{percent(result.scaling_efficiency)} scaling efficiency",
            waiting is not None and f"{duration(waiting)} of exposed communication a step",
        ]
    )


def compile_time(result: Result) -> str:
    if result.compile_s is None:
        return DASH
    return f"{figure(result.compile_s)} s{' (cached)' if result.facts.compiler.compile_cache_hits else ''}"


def gpu_line(result: Result) -> str:
    if not (gpu := result.gpu):
        return ""
    return joined(
        [
            gpu.utilization_percent is not None and f"{gpu.utilization_percent:.0f}% busy",
            gpu.power_w and f"{gpu.power_w:.0f} W",
            gpu.sm_clock_mhz
            and f"{gpu.sm_clock_mhz:.0f} MHz{' at the power cap' if POWER_CAP in gpu.throttle_reasons else ''}",
            gpu.energy_j_per_sample and f"{figure(gpu.energy_j_per_sample)} J a sample",
        ]
    )


def _traced(found: Explanation) -> list[Part]:
    """The largest operators and layers, per traced step."""
    on_device, steps = found.basis == "device", max(1, found.steps)
    times = [(operator.device_ms or 0.0) if on_device else operator.self_ms for operator in found.operators]
    total = found.work_ms
    rows: list[list[str | Bar]] = [
        [operator.name, f"{round(operator.calls / steps, 1):g}", duration(ms / steps), percent(ms / total)]
        for operator, ms in zip(found.operators[:TOP], times, strict=False)
    ]
    share = "Of GPU work" if on_device else "Of all operators"
    columns = ["Top operators, per traced step", "Calls", "Device time" if on_device else "Self time", share]
    layers = trace_tables.module_table(
        "Slowest layers, traced", found, trace_tables.own_times(found.modules)[:TOP], steps
    )
    layers.columns[-1] = share
    level = 5 if layers.rows else 3
    slowed = not on_device and (found.tracing_slowdown or 1) > MUCH_SLOWER
    return [
        *([first_rows(layers, 3, 3, 3)] if layers.rows else []),
        first_rows(Table(columns, rows, "wrrr"), level, level, level),
        *as_detail(level, trace_tables.without_operator(found)),
        *([Paragraph(f"Those times are too high: {trace_report.slowdown(found)}.", quiet=True, detail=3)] * slowed),
    ]
