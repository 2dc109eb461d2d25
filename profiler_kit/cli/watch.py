"""`profkit watch`."""

import signal
import sys
from contextlib import suppress
from typing import Annotated

import typer

from profiler_kit.cli import console, flags
from profiler_kit.cli.flags import Many, One, option
from profiler_kit.cli.output import Output, exit_code, say_where


def watch(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A Python file, or with -m a module.")],
    arguments: flags.ArgumentsArgument = None,
    module: Annotated[bool, typer.Option("--module", "-m", help="Run SCRIPT as `python -m` does.")] = False,
    steps: Annotated[One, option("--steps", "N", "End the script after N timed steps and the trace. [let it run]")] = None,
    warmup: Annotated[One, option("--warmup", "N", "Steps to leave out after the first. [5, or more if the loader reads ahead]")] = None,
    timeout: Annotated[One, option("--timeout", "SECONDS", "End a script that has begun and then takes no step for this long.")] = None,
    precision: Annotated[One, option("--precision", "VALUE", "Train with bf16, fp16, tf32 or fp32-strict.")] = None,
    memory_format: Annotated[One, option("--memory-format", "VALUE", "Train in channels_last.")] = None,
    channels_last: flags.ChannelsLastOption = False,
    compile: Annotated[One, option("--compile", "VALUE", "Compile the models: on, reduce-overhead or max-autotune.")] = None,
    optimizer: Annotated[One, option("--optimizer", "fused", "Fuse the script's optimizers.")] = None,
    workers: Annotated[One, option("--workers", "N", "num_workers of every torch DataLoader.")] = None,
    checkpointing: Annotated[One, option("--checkpointing", "on", "Recompute the models' repeated blocks in backward.")] = None,
    threads: Annotated[One, option("--threads", "N", "CPU threads.")] = None,
    allocator: Annotated[One, option("--allocator", "VALUE", "retain, tcmalloc, jemalloc or mimalloc.")] = None,
    flush_denormal: Annotated[One, option("--flush-denormal", "VALUE", "off or on: whether the CPU treats denormal numbers as zero.")] = None,
    set: Annotated[Many, option("--set", "KEY=VALUE", "A torch setting, such as cudnn.benchmark.")] = None,
    env: Annotated[Many, option("--env", "KEY=VALUE", "An environment variable for the script.")] = None,
    inference: Annotated[bool, flags.flag("--inference", "The script only runs its model: time that.")] = False,
    data_fn: flags.DataFnOption = None,
    step_fn: flags.StepFnOption = None,
    no_trace: flags.NoTraceOption = False,
    trace_steps: flags.TraceStepsOption = None,
    trace_after: Annotated[One, option("--trace-after", "N", "Timed steps before the trace. [10; on a GPU, --steps or 100]")] = None,
    with_stack: flags.WithStackOption = False,
    peak_flops: flags.PeakFlopsOption = None,
    peak_bandwidth: flags.PeakBandwidthOption = None,
    name: flags.NameOption = None,
    tag: flags.TagOption = None,
    experiment: flags.ExperimentOption = None,
    tracking_uri: flags.TrackingUriOption = None,
    no_mlflow: flags.NoMlflowOption = False,
    runs_dir: flags.RunsDirOption = None,
    format: flags.FormatOption = None,
    output: flags.OutputOption = None,
) -> None:  # fmt: skip
    """Profile an unchanged training script, data loading included.

    \b
      profkit watch --steps 200 train.py --epochs 3
      profkit watch --precision bf16 --channels-last train.py

    The script trains for real. Our options come before it, and its own after it. The report goes to stderr, or to
    --output.
    """
    options = dict(locals())
    given = {key: value for key, value in options.items() if value not in (None, False, [])}
    for key in ("script", "arguments", "module", "format", "output"):
        given.pop(key, None)

    from profiler_kit.measure.commands.watching.script import watch_script
    from profiler_kit.measure.request.options import ScriptCall

    out = Output(format, output, [script], sys.stderr)
    outcome = watch_script(ScriptCall(script, arguments or [], module), given)
    try:
        if outcome.problem:
            console.say(outcome.problem, "profkit: ")
            console.say_if_misplaced(arguments or [], options)
        if outcome.run:
            if out.format == "table" and not output:
                console.say("")
            out.show_run(outcome.run)
            say_where(outcome.run)
    finally:  # Also where stderr has gone, as after a hang-up.
        if outcome.exit_code < 0:
            _die_of(-outcome.exit_code)
        if outcome.exit_code or outcome.code_is_final:
            Output.unwritten = False
            raise typer.Exit(outcome.exit_code)
    raise typer.Exit(exit_code(outcome.run) if outcome.run else int(bool(outcome.problem)))


def _die_of(number: int) -> None:
    """As the script did, so that a shell's loop ends on Ctrl-C, and a scheduler names the signal."""
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # It would replace the script's core file.
    with suppress(OSError):
        sys.stderr.flush()
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    raise typer.Exit(128 + number)  # A container's first process cannot signal itself.
