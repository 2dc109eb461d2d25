"""Every option, once. The command line, its help, Python's keywords, study keys and docs/options.md come from here.

A new option is a row here and a field of what it `goes_to`. A setting that a run can vary is a row in `axes.py`.
"""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cache, partial
from typing import Any, Literal

from profiler_kit.core import limits, readers, values
from profiler_kit.core.axes import AXES
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.values import Reader, boolean, count, one_text

FORMATS = ("table", "json", "csv", "markdown", "html")

Target = Literal["axes", "keyed_axes", "config", "plan", "study", "run", "output", "command"]
"""An axis of a study, or one for each key; a field of `Config`, `Plan`, `Study` or `RunOptions`; where the results are
printed; or the command's own function, in which case it is no key of a study file."""


@dataclass(frozen=True)
class Option:
    name: str
    """Its key in Python and in a study file and, with dashes, its flag."""

    metavar: str | None
    """What the help calls its value. None for a flag that takes none."""

    read: Reader
    goes_to: Target
    commands: tuple[str, ...]
    help: str
    _: KW_ONLY
    field_name: str | None = None
    """Where that differs from `name`."""

    repeats: bool = False
    takes_table: bool = False
    """Whether its value may be a dict in Python, and a table in a study file."""

    short_flags: tuple[str, ...] = ()
    negated: bool = False
    """Whether it is on by default, so that its flag is `--no-NAME`."""

    needs_script: bool = False
    read_for_script: Reader | None = None
    overrides: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """By command, the fields that differ there."""

    @property
    def keyword(self) -> str:
        """Its flag, as a Python name."""
        return f"no_{self.name}" if self.negated else self.name


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _in_watch(metavar: str, help: str) -> dict[str, dict[str, str]]:
    return {"watch": {"metavar": metavar, "help": help}}


def _axis(name: str) -> Option:
    axis = AXES[name]
    row = Option(name, "LIST", partial(readers.axis, read=axis.read), "axes", _MODEL, axis.help, repeats=True)
    if axis.in_watch:
        row = replace(row, commands=_STEPS, overrides=_in_watch(*axis.in_watch))
    return replace(row, short_flags=axis.short_flags, needs_script=axis.needs_script)


_TRIALS = ("run", "tune")
_MODEL = (*_TRIALS, "memory")
_TIMING = (*_TRIALS, "watch")
_STEPS = (*_TIMING, "memory")
_STORED = ("compare", "analyze", "list", "show", "history", "sync")
_PRINTING = (*_STEPS, *_STORED, "models", "doctor")
_PLACED_AXES = ("model", "batch_size", "precision", "memory_format", "compile", "ranks", "sharding")

# fmt: off
GROUPS: dict[str, list[Option]] = {
    "What to measure": [
        _axis("model"),
        Option("fit", "SIZE", values.byte_size, "command", ("memory",),
               "Find the largest batch that fits in this much memory, such as 80GB."),
        Option("inference", None, boolean, "config", _STEPS, "Forward only, in eval mode, without gradients.",
               overrides={"watch": {"help": "The script only runs its model: time that."}}),
        Option("input_shape", "C,H,W", readers.shape, "config", _MODEL, "One sample's shape, channels first."),
        Option("seed", "N", count(0, 2**32 - 1), "config", _MODEL, "For weights and data. [42]"),
        Option("loss_scaling", None, boolean, "config", _TRIALS, "fp16 without a gradient scaler.", negated=True),
        Option("config", "FILE", readers.path, "command", ("run",), "TOML with these options and named studies."),
        Option("study", "LIST", readers.names, "command", ("run",), "Run only these studies of the file.",
               repeats=True),
        Option("dry_run", None, boolean, "command", ("run",), "List the configs and stop."),
        Option("resume", "RUN", one_text, "command", _TRIALS, "Finish an interrupted run."),
    ],
    "For a script": [
        Option("module", None, boolean, "command", _TIMING, "Run SCRIPT as `python -m` does.",
               overrides={"watch": {"short_flags": ("-m",)}}),
        Option("data_fn", "NAME", readers.functions, "plan", _TIMING, "The script's function that fetches a batch.",
               repeats=True, needs_script=True),
        Option("step_fn", "NAME", readers.function, "plan", _TIMING, "The script's function that takes one step.",
               needs_script=True),
        Option("allow_writes", None, boolean, "plan", _TRIALS,
               "Let the script write to your files where profkit cannot redirect that.", needs_script=True),
        Option("allow_uploads", None, boolean, "plan", _TRIALS,
               "Let every trial of the script upload to servers, and change or delete what is there.",
               needs_script=True),
    ],
    "Settings": [
        *map(_axis, ("batch_size", "precision", "memory_format")),
        Option("channels_last", None, boolean, "study", _STEPS, "Short for --memory-format channels_last."),
        _axis("compile"),
        *(_axis(name) for name in AXES if name not in _PLACED_AXES),
        Option("arg", "KEY=LIST", readers.keyed_axes, "keyed_axes", _MODEL,
               "A keyword argument for the model's builder, or what {KEY} stands for in the script's arguments.",
               repeats=True, takes_table=True,
               read_for_script=partial(readers.keyed_axes, literal=readers.as_typed)),
        Option("set", "KEY=LIST", readers.keyed_axes, "keyed_axes", _STEPS,
               "A switch of the framework. In torch: cudnn.benchmark, cudnn.deterministic, cudnn.enabled, "
               "cudnn.allow_tf32, mkldnn.enabled, deterministic, matmul_precision.",
               repeats=True, takes_table=True,
               overrides=_in_watch("KEY=VALUE", "A torch setting, such as cudnn.benchmark.")),
        Option("env", "KEY=LIST", partial(readers.keyed_axes, literal=values.unquote), "keyed_axes", _STEPS,
               "An environment variable for the measured process.",
               repeats=True, takes_table=True,
               overrides=_in_watch("KEY=VALUE", "An environment variable for the script.")),
    ],
    "Verdicts": [
        Option("baseline", "KEY=VALUE", readers.baseline, "study", ("run",),
               "What the others are compared with. [the first config]",
               repeats=True, takes_table=True,
               read_for_script=partial(readers.baseline, literal=readers.as_typed)),
        Option("tolerance", "PERCENT", values.percentage, "plan", (*_TRIALS, "compare"),
               "What counts as the same speed. [2%]"),
        Option("exact", None, boolean, "command", ("tune",), "Keep the precision as it is."),
        Option("numerics", None, boolean, "plan", _TIMING, "Do not check that the settings train the same.",
               negated=True),
        Option("fail_slower", "PERCENT", values.percentage, "plan", ("run", "compare"),
               "Exit 3 if a config is shown to be this much slower."),
        Option("against", "GIT_REF", one_text, "study", ("run",), "Measure that commit of your code as the baseline."),
    ],
    "How long": [
        Option("time", "SECONDS", values.seconds, "plan", _TRIALS,
               "How long to time each config, such as 30s or 2m. Start-up, compiling and warm-up come on top. "
               "[10; more for a close call]",
               field_name="time_s",
               overrides={"tune": {"metavar": "DURATION", "help": "For the whole search, such as 90s or 2m. [5m]"}}),
        Option("steps", "N", count(1), "plan", _TIMING, "Timed steps in each process, in place of --time.",
               overrides=_in_watch("N", "End the script after N timed steps and the trace. [let it run]")),
        Option("total_steps", "N", count(1), "plan", ("watch",),
               "Steps in the whole training, to say how long it takes. [read from the loop or the trainer]"),
        Option("warmup", "N", count(0), "plan", _TIMING, "Warm-up steps after the first step. [automatic]",
               overrides=_in_watch("N", "Steps to leave out after the first. [5, or more if the loader reads ahead]")),
        Option("rounds", "N", count(1), "plan", ("run",), "Fresh processes per config. [1, or 5 and more to compare]"),
        Option("timeout", "SECONDS", values.seconds, "plan", _STEPS,
               "Give up on a process that makes no progress. [600; 3600 if compiled]", field_name="timeout_s",
               overrides=_in_watch("SECONDS", "End a script that has begun and then takes no step for this long.")),
    ],
    "Trace and peaks": [
        Option("trace", None, boolean, "plan", _TIMING, "Capture no trace.", negated=True),
        Option("trace_steps", "N", count(1), "plan", _TIMING, "Steps in the trace. [3]"),
        Option("trace_after", "N", count(1), "plan", ("watch",),
               "Timed steps before the trace. [10; on a GPU, --steps or 100]"),
        Option("with_stack", None, boolean, "plan", _TIMING, "Record Python stacks in the trace."),
        Option("peak_flops", "RATE", partial(values.rate, unit="flop"), "plan", (*_TIMING, "analyze"),
               "One device's peak FLOP/s, such as 312T. [known or measured]",
               overrides={"analyze": {"help": "Such as 312T. [the card's]"}}),
        Option("peak_bandwidth", "RATE", partial(values.rate, unit="b"), "plan", (*_TIMING, "analyze"),
               "Its memory's bytes a second, such as 2039G.",
               overrides={"analyze": {"help": "Such as 2039GB/s. [the card's]"}}),
    ],
    "Output": [
        Option("format", "FORMAT", one_text, "output", _PRINTING,
               f"{', '.join(FORMATS)}. [table, or by the file's ending]"),
        Option("output", "FILE", one_text, "output", _PRINTING, "Write the results there.", short_flags=("-o",)),
        Option("verbose", None, boolean, "command", (*_STEPS, "show", "compare", "analyze"),
               "Print every table, and not only one screen.", short_flags=("-v",)),
        Option("runs_dir", "DIR", readers.path, "run", (*_TIMING, *_STORED, "ui"),
               "Where runs are stored. [profkit-runs]"),
    ],
    "Tracking": [
        Option("name", "TEXT", one_text, "run", _TIMING, "A name for the run."),
        Option("tag", "KEY=VALUE", readers.tags, "run", _TIMING, "A tag for the run.", repeats=True, takes_table=True),
        Option("experiment", "TEXT", one_text, "run", (*_TIMING, "list", "history", "sync"),
               "The MLflow experiment. [profkit]",
               overrides={name: {"help": "Look only in this MLflow experiment."} for name in ("list", "history")}
               | {"sync": {"help": "Upload there. [each run's own]"}}),
        Option("tracking_uri", "URI", one_text, "run", (*_TIMING, *_STORED, "ui", "doctor"),
               "The MLflow store or server. [./mlflow.db]"),
        Option("mlflow", None, boolean, "run", _TIMING, "Keep the run only in its folder.", negated=True),
    ],
    "Devices and processes": [
        *map(_axis, ("ranks", "sharding")),
        Option("ray", "ADDRESS", one_text, "run", _TRIALS, "Measure on this running Ray cluster: HOST:PORT, or auto."),
        Option("memory_limit", "SIZE", values.byte_size, "plan", _TRIALS,
               "The memory that the configs may use together, such as 8GB.", field_name="memory_limit_bytes"),
        Option("python", "PATH", readers.pythons, "plan", _MODEL,
               "Measure with this interpreter. FRAMEWORK=PATH is for one framework.", repeats=True, takes_table=True),
        Option("spawn", None, boolean, "plan", _TRIALS, "Start each process as a new interpreter instead of a fork."),
    ],
    "Other commands": [
        Option("against", "TRACE", one_text, "command", ("analyze",), "Show what changed from this trace."),
        Option("top", "N", count(2), "command", ("analyze",), "Rows in each table. It implies --verbose. [8]"),
        Option("where", "KEY=VALUE", readers.pairs, "command", ("list", "history"),
               "Only runs with this user, host, device, commit, model, name or tag.", repeats=True, takes_table=True),
        Option("local", None, boolean, "command", ("list",), "Do not ask the tracking server."),
        Option("config", "N", count(1), "command", ("history",), "Which of the run's configs. [the first]"),
        Option("verify", None, boolean, "command", ("doctor",),
               "Measure workloads whose answers are known, in a few minutes."),
        Option("quick", None, boolean, "command", ("doctor",), "With --verify: less of it, in about half a minute."),
        Option("device", "NAME", AXES["device"].read, "command", ("doctor",),
               "With --verify: cpu, cuda, cuda:N or mps. [the best present]"),
    ],
}
# fmt: on
_ROWS = [row for rows in GROUPS.values() for row in rows]


def in_command(command: str, rows: list[Option]) -> list[Option]:
    """Those of `rows` that the command takes, as it words them."""
    return [replace(row, **row.overrides.get(command, {})) for row in rows if command in row.commands]


@cache
def options_of(command: str) -> dict[str, Option]:
    return {row.name: row for row in in_command(command, _ROWS)}


def going_to(target: Target, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the checked `options` that go to `target`, by their fields' names."""
    rows = (row for row in _ROWS if row.goes_to == target and row.name in options)
    return {row.field_name or row.name: options[row.name] for row in rows}


def read_option(command: str, name: str, value: Any) -> Any:
    """The checked value of one option. None means not given."""
    return None if value is None else options_of(command)[name].read(value, flag_of(name))


def read_options(command: str, given: Mapping[str, Any], *, for_script: bool = False) -> dict[str, Any]:
    """The checked values of the command's keys, from the command line, Python or a file. None means not given."""
    taken = (row for row in options_of(command).values() if row.goes_to != "command")
    rows = {key: row for row in taken for key in (row.name, row.keyword)}
    options: dict[str, Any] = {}
    for key, value in given.items():
        key = values.match(key, rows) or _refuse(command, key, list(rows))
        row, flag = rows[key], flag_of(key)
        if value is None:
            continue
        limits.check_size(value, flag)
        if isinstance(value, list) and len(value) == 1 and not row.repeats:
            value = value[0]
        if row.name in options:
            raise ProfkitError(f"The option {row.name} is given twice.", "Keep one, with a list of values.")
        value = ((for_script and row.read_for_script) or row.read)(value, flag)
        options[row.name] = value if key == row.name else not value
    if options.pop("channels_last", False) and "channels_last" not in options.setdefault("memory_format", []):
        options["memory_format"].append("channels_last")
    return options


def _refuse(command: str, key: str, choices: list[str]) -> str:
    name = values.fold(key)
    if (row := next((row for row in _ROWS if name in (row.name, row.keyword)), None)) is None:
        raise ProfkitError(f"Unknown option {key.strip()!r}.", values.suggest(key, choices))
    if command in row.commands:
        raise ProfkitError(f"{flag_of(name)} cannot be given here.", "Give it on the command line.")
    raise ProfkitError(f"{command} takes no {flag_of(name)}.", f"That is an option of `profkit {row.commands[0]}`.")
