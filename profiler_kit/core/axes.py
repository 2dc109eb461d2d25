"""The settings that a run can vary. Their options, labels and headings all come from this table.

A new axis is a row here, a field of `Config`, and a module in `runtime/backends/pytorch/settings/`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from profiler_kit.core import allocators, values
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.values import Reader, choice, count

AS_IS = "as-is"
"""Any axis takes this value, which leaves the setting alone. A field of `Config` that can be None is then None."""


@dataclass(frozen=True)
class Axis:
    name: str
    """Its field in `Config`, its key in a study file and, with dashes, its flag."""

    read: Reader
    """Checks one value as it was typed, and gives its one spelling."""

    help: str
    short_flags: tuple[str, ...] = ()
    label: str = "{name}={value}"
    """How it tells one config from the others."""

    heading: Callable[[Any], object] | None = None
    """From a config to its words in a report's heading, or to nothing. Without this, the label stands there."""

    reference: str | int | None = None
    """For an axis that changes the numerics, the value that the numerical check compares with. It may be `AS_IS`."""

    changes_training: bool = False
    """Whether another value trains something else, and not just the same at another speed."""

    for_scripts: tuple[str, ...] | bool = True
    """Whether a script takes it, or which of its values."""

    instead: str = ""
    """What to do for a script that does not take it."""

    needs_script: bool = False
    """Whether only a script takes it."""

    in_watch: tuple[str, str] | None = None
    """If `watch` takes it, with one value: what the help calls that value, and the help."""


def _model(value: Any, flag: str) -> Any:
    return value if callable(value) else values.one_text(value, flag)


def _batch_size(value: Any, flag: str) -> int | str:
    if str(value).strip()[:1].isalpha():
        if word := values.match(str(value), ("reference", "max")):
            return word
        raise ProfkitError(f"Unknown batch size {value!r}.", "Give a number, reference or max.")
    return values.whole_number(value, "Batch size", least=1)


def _device(value: Any, flag: str) -> str:
    if found := re.fullmatch(r"cuda:(\d+)", values.fold(str(value))):
        return f"cuda:{int(found[1])}"
    if kind := values.match(str(value), ("cpu", "cuda", "mps")):
        return kind
    # No "did you mean": the nearest spelling to gpu is cpu.
    raise ProfkitError(f"Unknown device {str(value).strip()!r}.", "Choose from cpu, cuda, cuda:N and mps.")


def _precision(value: Any, flag: str) -> str:
    if found := _PRECISION_ALIASES.get(values.fold(str(value))) or values.match(str(value), _PRECISIONS):
        return found
    # No "did you mean": the nearest spelling is often another precision.
    hint = "Choose from fp32, fp32-strict, tf32, bf16 and fp16 (mixed), or bf16-true and fp16-true (the weights too)."
    raise ProfkitError(f"Unknown precision {str(value).strip()!r}.", hint)


_PRECISIONS = ("fp32", "fp32-strict", "tf32", "bf16", "fp16", "bf16-true", "fp16-true")
_PRECISION_ALIASES = {
    **dict.fromkeys(("32", "32_true"), "fp32"),
    **dict.fromkeys(("16", "16_mixed"), "fp16"),
    "bf16_mixed": "bf16",
    "16_true": "fp16-true",
}
"""As Lightning spells them."""


def _for_scripts(name: str, read: Reader, value: str, help: str) -> Axis:
    """An axis that changes one thing in a script. `watch` calls its value `value`."""
    in_run = f"{value}: {help} [left alone]"
    return Axis(name, read, in_run, reference=AS_IS, needs_script=True, in_watch=(value, help[0].upper() + help[1:]))


_OFF = choice("off", false="off")

# The first row varies slowest in a run's list of configs.
_ROWS = (
    Axis(
        "model",
        _model,
        "A name from `profkit models`, all, any torchvision classifier or keras.applications name, timm:NAME, "
        "hf:NAME, file.py:function or package.module:function.",
        short_flags=("-m",),
        label="{value}",
        changes_training=True,
        for_scripts=False,
        instead="Give a script or a model, not both.",
    ),
    Axis(
        "framework",
        choice(*FRAMEWORKS),
        f"{', '.join(FRAMEWORKS)}. [the first that has the model]",
        label="{value}",
        heading=lambda config: config.framework != DEFAULT_FRAMEWORK and config.framework,
        for_scripts=False,
        instead="The script chooses its framework. For Keras's backend, try --env KERAS_BACKEND=torch,tensorflow.",
    ),
    Axis(
        "device",
        _device,
        "cpu, cuda, cuda:N, mps. [the best present]",
        label="{value}",
        heading=lambda config: f"on {config.device}",
        for_scripts=False,
        instead="Vary the script's own option, as in: --arg dev=cpu,cuda train.py --device {dev}",
    ),
    Axis(
        "batch_size",
        _batch_size,
        "A number, reference (the model's GPU batch) or max (the largest that fits). [the model's own; else 32 on a "
        "GPU and 4 on a CPU]",
        short_flags=("-b",),
        label="batch={value}",
        heading=lambda config: config.batch_size and f"batch {config.batch_size}",
        changes_training=True,
        for_scripts=False,
        instead="Vary the script's own option, as in: --arg bs=16,32 train.py --batch-size {bs}",
    ),
    Axis(
        "precision",
        _precision,
        "fp32 (the framework's defaults), fp32-strict (TF32 off), tf32, bf16 and fp16 (mixed), bf16-true and fp16-true "
        "(the weights too). [fp32]",
        label="{value}",
        reference="fp32",
        for_scripts=_PRECISIONS[:5],
        in_watch=("VALUE", "Train with bf16, fp16, tf32 or fp32-strict."),
    ),
    Axis(
        "memory_format",
        choice("channels_first", "channels_last", "mkldnn", nchw="channels_first", nhwc="channels_last"),
        "channels_first (or nchw), channels_last (or nhwc), mkldnn. [the framework's own]",
        label="{value}",
        reference="channels_first",
        for_scripts=("channels_first", "channels_last"),
        in_watch=("VALUE", "Train in channels_last."),
    ),
    Axis(
        "compile",
        choice("off", "on", "reduce-overhead", "max-autotune", "xla", true="on", false="off"),
        "off, on, reduce-overhead, max-autotune, xla. [off; on for tensorflow]",
        heading=lambda c: (c.compile != "off" or c.framework != DEFAULT_FRAMEWORK) and f"compile {c.compile}",
        reference="off",
        for_scripts=("off", "on", "reduce-overhead", "max-autotune"),
        in_watch=("VALUE", "Compile the models: on, reduce-overhead or max-autotune."),
    ),
    Axis(
        "optimizer",
        choice("sgd", "adam", "adamw", "sgd-fused", "adam-fused", "adamw-fused", "fused"),
        "sgd, adam, adamw, each also with -fused; or fused, which fuses the workload's or script's own. [its own]",
        heading=lambda config: "fused optimizer" if config.optimizer == "fused" else config.optimizer,
        changes_training=True,
        for_scripts=("fused",),
        in_watch=("fused", "Fuse the script's optimizers."),
    ),
    Axis(
        "threads",
        count(1, 4096),
        "CPU threads, for each rank. [OMP_NUM_THREADS, or else the physical cores]",
        heading=lambda config: config.threads and f"{config.threads} thread{'s' * (config.threads > 1)}",
        in_watch=("N", "CPU threads."),
    ),
    Axis(
        "workers",
        count(0, 1024),
        "num_workers of every torch DataLoader. [left alone]",
        in_watch=("N", "num_workers of every torch DataLoader."),
    ),
    Axis(
        "persistent_workers",
        choice("off", "on", true="on", false="off"),
        "off, on: whether each torch DataLoader keeps its workers from one epoch to the next. [left alone]",
        in_watch=("VALUE", "off or on: whether each torch DataLoader keeps its workers between epochs."),
    ),
    Axis(
        "ranks",
        count(1, 256),
        "Data-parallel processes, each with a whole batch. [1]",
        heading=lambda config: config.ranks > 1 and f"on each of {config.ranks} ranks",
        changes_training=True,
    ),
    Axis(
        "sharding",
        choice("ddp", "fsdp"),
        "ddp, fsdp: whether each of the --ranks holds the whole model, or a share of it. [ddp]",
        label="{value}",
        heading=lambda config: config.sharding != "ddp" and config.sharding,
        reference="ddp",
        for_scripts=False,
        instead="Vary the script's own option with --arg.",
    ),
    Axis(
        "accumulate",
        count(1, 4096),
        "Batches in each step, whose gradients are added up. [1]",
        heading=lambda config: config.accumulate > 1 and f"{config.accumulate} batches a step",
        reference=1,
        changes_training=True,
        for_scripts=False,
        instead="Vary the script's own option, as in: --arg n=1,4 train.py --accumulate {n}",
    ),
    Axis(
        "checkpointing",
        choice("off", "on", true="on", false="off"),
        "off, on: recompute the model's repeated blocks in backward, to save memory. [off]",
        heading=lambda config: config.checkpointing == "on" and "checkpointing",
        reference="off",
        in_watch=("on", "Recompute the models' repeated blocks in backward."),
    ),
    Axis(
        "allocator",
        choice(*allocators.NAMES),
        f"{', '.join(allocators.NAMES)}: the C library's memory allocator. [default, which is the one you have]",
        heading=lambda config: config.allocator != allocators.DEFAULT and f"allocator {config.allocator}",
        in_watch=("VALUE", "retain, tcmalloc, jemalloc or mimalloc."),
    ),
    Axis(
        "flush_denormal",
        choice("off", "on", true="on", false="off"),
        "off, on: whether the CPU treats denormal numbers as zero. [left alone]",
        reference="off",
        in_watch=("VALUE", "off or on: whether the CPU treats denormal numbers as zero."),
    ),
    Axis(
        "attention",
        choice("cudnn", "flash", "efficient", "math", "sdpa"),
        "cudnn, flash, efficient, math: the kernel that scaled_dot_product_attention prefers. sdpa: have a script's "
        "Hugging Face model call that function. [left alone]",
        reference=AS_IS,
        in_watch=("VALUE", "cudnn, flash, efficient or math: the attention kernel. sdpa: leave eager attention."),
    ),
    _for_scripts("anomaly_detection", _OFF, "off", "keep a script from switching anomaly detection on."),
    _for_scripts("gc_collect", _OFF, "off", "skip the gc.collect() in a script's loop."),
    _for_scripts("empty_cache", _OFF, "off", "skip the empty_cache() in a script's loop."),
    _for_scripts("gc_freeze", choice("on", true="on"), "on", "call gc.freeze() before a script's loop."),
    _for_scripts("deterministic_fill", _OFF, "off", "keep a script's deterministic mode from filling new tensors."),
    _for_scripts("prefetch_factor", count(1, 1024), "N", "the batches that each of a script's workers loads ahead."),
    _for_scripts("opencv_threads", count(0, 1024), "N", "the threads of OpenCV in a script and its workers."),
    _for_scripts("pin_memory", choice("on", true="on"), "on", "pin a script's batches, and copy them without waiting."),
)
AXES = {axis.name: axis for axis in _ROWS}
