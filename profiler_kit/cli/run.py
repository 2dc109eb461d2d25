"""`profkit run`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from profiler_kit.cli import console, flags
from profiler_kit.cli.flags import Many, One, flag, option
from profiler_kit.cli.output import Output, exit_code, say_where
from profiler_kit.core.axes import AXES
from profiler_kit.core.errors import Interrupted, ProfkitError

if TYPE_CHECKING:
    from profiler_kit.core.result import Run
    from profiler_kit.measure.request.studies import Request


def _with_axes(command: Callable[..., None]) -> Callable[..., None]:
    """Typer reads a command's options from its signature, so give that a parameter for each axis."""
    parameters = {name: each for name, each in inspect.signature(command).parameters.items() if name != "axes"}
    for name, axis in AXES.items():
        kind = Annotated[Many, option(f"--{name.replace('_', '-')}", "LIST", axis.help, *axis.short_flags)]
        parameters[name] = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
    command.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    return command


@_with_axes
def run(
    *,
    script: Annotated[One, typer.Argument(metavar="SCRIPT", help="Your training script, in place of --model.", show_default=False)] = None,
    arguments: flags.ArgumentsArgument = None,
    channels_last: flags.ChannelsLastOption = False,
    arg: Annotated[Many, option("--arg", "KEY=LIST", "A keyword argument for the model's builder, or what {KEY} stands for in the script's arguments.")] = None,
    set: Annotated[Many, option("--set", "KEY=LIST", "A switch of the framework. In torch: cudnn.benchmark, cudnn.deterministic, cudnn.enabled, cudnn.allow_tf32, mkldnn.enabled, deterministic, matmul_precision.")] = None,
    env: Annotated[Many, option("--env", "KEY=LIST", "An environment variable for the measured process.")] = None,
    inference: Annotated[bool, flag("--inference", "Forward only, in eval mode, without gradients.")] = False,
    input_shape: Annotated[One, option("--input-shape", "C,H,W", "One sample's shape, channels first.")] = None,
    no_loss_scaling: Annotated[bool, flag("--no-loss-scaling", "fp16 without a gradient scaler.")] = False,
    seed: Annotated[One, option("--seed", "N", "For weights and data. [42]")] = None,
    module: Annotated[bool, flag("--module", "Run SCRIPT as `python -m` does.")] = False,
    data_fn: flags.DataFnOption = None,
    step_fn: flags.StepFnOption = None,
    allow_writes: Annotated[bool, flag("--allow-writes", "Let the script write to your files where profkit cannot redirect that.")] = False,
    allow_uploads: Annotated[bool, flag("--allow-uploads", "Let every trial of the script upload to servers, and change or delete what is there.")] = False,
    time: Annotated[One, option("--time", "SECONDS", "How long to time each config, such as 30s or 2m. Start-up, compiling and warm-up come on top. [10]")] = None,
    steps: Annotated[One, option("--steps", "N", "Timed steps in each process, in place of --time.")] = None,
    warmup: Annotated[One, option("--warmup", "N", "Warm-up steps after the first step. [automatic]")] = None,
    rounds: Annotated[One, option("--rounds", "N", "Fresh processes per config. [1, or 5 and more to compare]")] = None,
    timeout: Annotated[One, option("--timeout", "SECONDS", "Give up on a process that makes no progress. [600; 3600 if compiled]")] = None,
    memory_limit: Annotated[One, option("--memory-limit", "SIZE", "The memory that the configs may use together, such as 8GB.")] = None,
    spawn: Annotated[bool, flag("--spawn", "Start each process as a new interpreter instead of a fork.")] = False,
    python: Annotated[Many, option("--python", "PATH", "Measure with this interpreter. FRAMEWORK=PATH is for one framework.")] = None,
    ray: Annotated[One, option("--ray", "ADDRESS", "Measure on this running Ray cluster: HOST:PORT, or auto.")] = None,
    no_trace: flags.NoTraceOption = False,
    trace_steps: flags.TraceStepsOption = None,
    with_stack: flags.WithStackOption = False,
    peak_flops: flags.PeakFlopsOption = None,
    peak_bandwidth: flags.PeakBandwidthOption = None,
    baseline: Annotated[Many, option("--baseline", "KEY=VALUE", "What the others are compared with. [the first config]")] = None,
    tolerance: Annotated[One, option("--tolerance", "PERCENT", "What counts as the same speed. [2%]")] = None,
    no_numerics: Annotated[bool, flag("--no-numerics", "Do not check that the configs compute the same results.")] = False,
    fail_slower: Annotated[One, option("--fail-slower", "PERCENT", "Exit 3 if a config is shown to be this much slower.")] = None,
    against: Annotated[One, option("--against", "GIT_REF", "Measure that commit of your code as the baseline.")] = None,
    config: Annotated[One, option("--config", "FILE", "TOML with these options and named studies.")] = None,
    study: Annotated[Many, option("--study", "LIST", "Run only these studies of the file.")] = None,
    name: flags.NameOption = None,
    tag: flags.TagOption = None,
    experiment: flags.ExperimentOption = None,
    tracking_uri: flags.TrackingUriOption = None,
    no_mlflow: flags.NoMlflowOption = False,
    runs_dir: flags.RunsDirOption = None,
    format: flags.FormatOption = None,
    output: flags.OutputOption = None,
    resume: Annotated[One, option("--resume", "RUN", "Finish an interrupted run.")] = None,
    dry_run: Annotated[bool, flag("--dry-run", "List the configs and stop.")] = False,
    **axes: Many,
) -> None:  # fmt: skip
    """Measure one config, or many side by side.

    \b
      profkit run -m resnet50 --precision fp32,bf16 --compile off,on
      profkit run --precision as-is,bf16 --workers 0,4 train.py --data ./images
      profkit run --arg bs=16,32 train.py --batch-size {bs}

    Give a setting a LIST, such as fp32,bf16, and every combination is compared with the first. The value as-is leaves
    a setting alone. Our options come before a script, and the script's own after it. Defaults are in [brackets].
    """
    options = {key: value for key, value in (axes | locals()).items() if key != "axes"}

    from profiler_kit import api
    from profiler_kit.measure.request.studies import read_request

    measure(options, partial(read_request, file=config, only=study), partial(api.execute, dry_run=dry_run))


def measure(options: dict[str, Any], read: "Callable[..., Request]", execute: "Callable[[Request], Run]") -> None:
    """From all the options of `run` or `tune` to its exit."""
    from profiler_kit import api
    from profiler_kit.measure.request.options import ScriptCall

    given = {key: value for key, value in options.items() if value not in (None, False, [])}
    script, models = options["script"], options["model"] or []
    if "resume" in given and (extra := given.keys() - {"resume", "runs_dir", "tracking_uri", "format", "output"}):
        hint = "Leave out the script." if script else f"Leave out --{min(extra).replace('_', '-')}."
        raise ProfkitError("A run is resumed with the options that it began with.", hint)
    for key in ("config", "study", "dry_run", "exact", "resume", "script", "arguments", "module"):
        given.pop(key, None)
    if options["module"] and not script:
        raise ProfkitError("--module needs the name of a module.", "Write it like `--module package.train`.")
    if script and models and not script.endswith(".py"):
        raise ProfkitError(f"{script!r} belongs to no option.", "A list takes commas and no spaces, as in fp32,bf16.")

    try:
        if resume := options["resume"]:
            out = Output(options["format"], options["output"])
            runs_dir = options["runs_dir"] or "profkit-runs"
            measured = api.resume(resume, runs_dir=runs_dir, tracking_uri=options["tracking_uri"])
        else:
            call = ScriptCall(script, options["arguments"] or [], options["module"]) if script else None
            request = read(given, script=call)
            inputs = [options.get("config"), script, *(each.rpartition(":")[0] for each in models)]
            out = Output(request.format, request.output, inputs)
            measured = execute(request)
    except Interrupted as interrupt:
        measured = api.load_run(interrupt.folder)
        measured.interrupted = True
    if options.get("dry_run"):
        _show_plan(measured, out)
        return
    if out.format == "table" and sys.stdout.isatty():
        console.say("")
    out.show_run(measured)
    say_where(measured)
    if not any(result.step_ms for result in measured.results):
        console.say_if_misplaced(options["arguments"] or [], options)
    raise typer.Exit(exit_code(measured))


def _show_plan(plan: "Run", out: Output) -> None:
    from profiler_kit.core.result import SCHEMA_VERSION
    from profiler_kit.reports.runs import describe_plan

    configs = [result.config for result in plan.results]
    out.show(
        lambda: describe_plan(plan),
        lambda: [config.settings() for config in configs],
        lambda: {"schema_version": SCHEMA_VERSION, "configs": configs},
    )
