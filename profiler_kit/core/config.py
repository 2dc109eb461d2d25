"""A config (one way to run a workload) and a plan (how to measure configs)."""

import os
import zlib
from typing import Any, Literal

from msgspec import Struct, structs

from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.secrets import Secrets

ScriptKind = Literal["file", "module", "command"]

UNKNOWN = "unknown"
"""A setting that a watched loop did not show."""

SEEN_IN_SCRIPTS = ("framework", "device", "batch_size", "inference")
"""A script chooses these itself, so they are no settings to tell its configs apart by."""

LONGEST_VALUE = 24
"""Of `--env`, `--arg` and `--set`, in a label."""

MIN_ROUNDS = 5
"""Fewer rounds than this carry no verdict."""


class Config(Struct, frozen=True, kw_only=True):
    """One way to run a workload or a script. Equal configs measure the same thing."""

    model: str
    framework: str = DEFAULT_FRAMEWORK
    device: str = "cpu"
    batch_size: int | None = 4
    """None only for a watched loop that does not show it."""

    precision: str = "fp32"
    """`bf16` and `fp16` keep fp32 weights; the `-true` forms cast them."""

    memory_format: str = "channels_first"
    compile: str = "off"
    inference: bool = False
    optimizer: str | None = None
    """None is the workload's own."""

    threads: int | None = 1
    """None only for a script that is left to choose."""

    ranks: int = 1
    """Data-parallel processes. The batch size and the threads are each one's."""

    input_shape: tuple[int, ...] | None = None
    loss_scaling: bool | None = True
    seed: int | None = 42
    """Both are None for a watched loop."""

    args: dict[str, Any] = {}
    set: dict[str, Any] = {}
    env: dict[str, str] = {}
    revision: str | None = None
    """The git ref that the model's code comes from. None is the working tree."""

    flush_denormal: str | None = None
    """None leaves it to the framework and the model's code."""

    allocator: str = "default"
    workers: int | None = None
    script: ScriptKind | None = None
    """Set where `model` is a script that profkit runs in trials. Its framework, device and batch size are as seen.

    A command's `model` is the script that it names, and its ranks are as seen too.
    """

    checkpointing: str = "off"
    accumulate: int = 1
    """A step takes this many batches of `batch_size`."""

    sharding: str = "ddp"
    persistent_workers: str | None = None
    anomaly_detection: str | None = None
    gc_collect: str | None = None
    empty_cache: str | None = None
    gc_freeze: str | None = None
    deterministic_fill: str | None = None
    prefetch_factor: int | None = None
    opencv_threads: int | None = None
    pin_memory: str | None = None
    attention: str | None = None

    def settings(self) -> dict[str, Any]:
        """Every setting under a flat name, such as `precision` or `arg.depth`."""
        flat = structs.asdict(self)
        for field, prefix in (("args", "arg"), ("set", "set"), ("env", "env")):
            flat |= {f"{prefix}.{key}": value for key, value in flat.pop(field).items()}
        return flat

    def with_settings(self, changes: dict[str, Any]) -> "Config":
        """A copy with settings changed by their flat names. None removes a `--set` or an `--env`."""
        fields: dict[str, Any] = {"args": dict(self.args), "set": dict(self.set), "env": dict(self.env)}
        for name, value in changes.items():
            kind, _, key = name.partition(".")
            if not key:
                fields[name] = value
            elif value is None and kind != "arg":
                fields[kind].pop(key, None)
            else:
                fields["args" if kind == "arg" else kind][key] = value
        return structs.replace(self, **fields)

    def without_secrets(self, secrets: Secrets | None = None) -> "Config":
        """A copy with its secrets hidden. Each is added to `secrets`."""
        secrets = secrets or Secrets()
        env = secrets.hide_values(self.env)
        # A script's arguments were hidden word by word, before they were joined.
        is_script = self.script or self.framework == UNKNOWN
        joined = {"argv": self.args["argv"]} if is_script and "argv" in self.args else {}
        args = secrets.hide_values({key: it for key, it in self.args.items() if key not in joined}) | joined
        return structs.replace(self, args=args, env=env)

    @property
    def samples(self) -> int:
        """The batch size of a config that profkit runs itself."""
        assert self.batch_size is not None
        return self.batch_size

    @property
    def thread_count(self) -> int:
        """The number of threads of a config that profkit runs itself."""
        assert self.threads is not None
        return self.threads

    @property
    def compiles(self) -> bool:
        return self.compile not in ("off", AS_IS)

    @property
    def dtype(self) -> str:
        """What the heavy operators should compute in."""
        return {"bf16": "bfloat16", "fp16": "float16"}.get(self.precision.removesuffix("-true"), "float32")

    @property
    def is_mixed(self) -> bool:
        return self.precision in ("bf16", "fp16")

    @property
    def uses_scaler(self) -> bool:
        return self.precision == "fp16" and bool(self.loss_scaling) and not self.inference

    def reference(self) -> "Config":
        """Plain fp32 eager in the framework's own layout, which the numerical check compares the others with.

        For a script, it is the script as it was written.
        """
        if self.script:
            names = [name for name, axis in AXES.items() if axis.reference and axis.for_scripts]
            return structs.replace(self, **{name: getattr(script_config(""), name) for name in names}, set={})
        given = {name: axis.reference for name, axis in AXES.items() if axis.reference and getattr(self, name)}
        plain = {name: None if value == AS_IS else value for name, value in given.items()}
        return structs.replace(self, **plain | {"memory_format": FRAMEWORKS[self.framework].memory_format}, set={})

    @property
    def is_reference(self) -> bool:
        if self.script or self.framework == UNKNOWN:  # A watched script is no trial, and has no `script`.
            changed = (getattr(self, name) not in (None, AS_IS, a.reference) for name, a in AXES.items() if a.reference)
            return not (self.set or any(changed))
        return self == self.reference()


_AS_WRITTEN: dict[str, Any] = dict.fromkeys(("precision", "memory_format", "compile"), AS_IS)


def script_config(model: str, **given: Any) -> Config:
    """A script's config. A setting that is not given, or is given as `as-is`, is left to the script."""
    unseen: dict[str, Any] = {"framework": UNKNOWN, "device": UNKNOWN, "batch_size": None, "threads": None}
    return Config(model=model, **unseen | _AS_WRITTEN | {name: it for name, it in given.items() if it != AS_IS})


def given_to_script(config: Config) -> list[str]:
    """The settings that have to be patched into a script's framework."""
    names = [name for name, axis in AXES.items() if axis.for_scripts and name not in ("ranks", "threads", "allocator")]
    as_written = script_config("")
    return [name for name in (*names, "set") if getattr(config, name) not in (None, AS_IS, getattr(as_written, name))]


class Plan(Struct, frozen=True, kw_only=True):
    """How long and how to measure. A count of None is chosen automatically."""

    time_s: float = 10.0
    default_time: bool = False
    """Whether the user left `time_s` open."""

    sequential: bool = False
    """Whether a large gain of the one candidate may end the rounds before the fifth."""

    steps: int | None = None
    warmup: int | None = None
    rounds: int | None = None
    timeout_s: float | None = None
    trace: bool = True
    trace_steps: int = 3
    trace_after: int | None = None
    """In a watched loop, the timed steps before the trace."""

    total_steps: int | None = None
    """The length of a watched training, where the user gives it."""

    with_stack: bool = False
    numerics: bool = True
    tolerance: float = 0.02
    fail_slower: float | None = None
    memory_limit_bytes: int | None = None
    spawn: bool = False
    python: dict[str, str] = {}
    """For each framework whose workers run in another environment, its interpreter."""

    data_fn: list[str] = []
    step_fn: str | None = None
    """The names of a script's functions that fetch a batch, and of the one that takes a step."""

    allow_writes: bool = False
    """Whether a script's trial may write to the user's files where profkit cannot redirect it."""

    allow_uploads: bool = False
    """Whether a script's trial may write to remote stores."""

    peak_flops: float | None = None
    peak_bandwidth: float | None = None
    """A second, and for one device, in place of what profkit knows or measures."""


def varying(configs: list[Config]) -> list[str]:
    """The names of the settings that tell these configs apart."""
    flat = [config.settings() for config in configs]
    names = dict.fromkeys(name for settings in flat for name in settings)
    if all(config.script for config in configs):
        names = {name: None for name in names if name not in SEEN_IN_SCRIPTS}
    return [name for name in names if len({repr(settings.get(name)) for settings in flat}) > 1]


def spell(name: str, value: Any) -> str:
    """A setting's value as a user would type it."""
    if value is None:
        in_scripts = (name for name, axis in AXES.items() if axis.needs_script)
        left_alone = dict.fromkeys(("threads", "workers", "persistent_workers", "attention", *in_scripts), AS_IS)
        return (left_alone | {"revision": "working tree", "optimizer": "own"}).get(name, "-")
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, list):
        return f"[{','.join(spell('', item) for item in value)}]"
    return str(value)


def label_of(name: str, value: Any) -> str:
    form = "{value}" if name == "revision" else "{name}={value}"
    if name in AXES and value != AS_IS:
        form = AXES[name].label
    text = spell(name, value)
    if "." in name and len(text) > LONGEST_VALUE:
        # A path's own name says most. The digest tells apart two values that end alike.
        end = os.path.basename(text.rstrip("/"))[-(LONGEST_VALUE - 8) :]
        text = f"...{end}~{zlib.crc32(text.encode(errors='replace')) % 16**4:04x}"
    return form.format(name=name.split(".", 1)[-1], value=text)


def labels(configs: list[Config], studies: list[str | None] | None = None, *, short: bool = False) -> list[str]:
    """A distinct name for each config: its model and what tells it apart. `short` leaves out a model that all share."""
    differing = varying(configs)
    names = differing if short and "model" not in differing else list(dict.fromkeys(["model", *differing]))
    models = {config.model for config in configs}
    files = {model: os.path.basename(model) if ".py:" in model or model.endswith(".py") else model for model in models}
    short_models = files if len(set(files.values())) == len(models) else {}
    seen: dict[str, int] = {}
    result = []
    for config, study in zip(configs, studies or [None] * len(configs), strict=True):
        settings = config.settings() | {"model": short_models.get(config.model, config.model)}
        words = [f"{study}:" if "model" in names else study] if study else []
        words += [label_of(name, settings[name]) for name in names if name in settings]
        label = " ".join(words) or label_of("model", settings["model"])
        seen[label] = seen.get(label, 0) + 1
        result.append(label if seen[label] == 1 else f"{label} #{seen[label]}")
    return result
