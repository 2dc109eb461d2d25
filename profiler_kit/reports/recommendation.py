"""What to say about the best config, and how to apply it."""

import shlex

from profiler_kit.core import allocators, starting
from profiler_kit.core.config import Config, given_to_script, spell, varying
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.result import Best, Run
from profiler_kit.reports.document import Listing, Paragraph, Part
from profiler_kit.reports.text import joined


def recommend(run: Run, best: Best, names: dict[int, str]) -> list[Part]:
    result = run.results[best.best]
    if any(run.results[index].config.revision for index in names):
        return []  # Two commits are no settings to choose between.
    text = f"Best: #{best.best + 1}, {names[best.best]}"
    if result.comparison:
        text += f", at {result.comparison.speedup:.2f}x the baseline's throughput."
    else:
        text += ", the baseline: no correct config is shown to be faster."
    if best.ties:
        text += f" The measurements do not rule out a tie with {joined(f'#{index + 1}' for index in best.ties)}."
    if result.numerics and result.numerics.ok is None:
        text += " Its numerics could not be checked."
    baseline = run.results[best.baseline].config
    applies = result.comparison and result.config.framework == baseline.framework
    return (applies and how_to_apply(baseline, result.config, result.recipe, f"{text} To apply it:")) or [
        Paragraph(text)
    ]


def how_to_apply(baseline: Config, config: Config, recipe: list[str], lead: str) -> list[Part]:
    """Nothing, where there is no line to change."""
    lines = list(recipe)
    for name in varying([baseline, config]):
        value = config.settings().get(name)
        if value is None:
            continue
        if name == "threads" and config.framework in FRAMEWORKS:
            lines.insert(0, FRAMEWORKS[config.framework].threads_code.format(value))
        elif config.script and name == "ranks":
            lines.insert(0, f"# start it with torchrun --nproc-per-node {value}")
        elif config.script and name.startswith("arg."):
            lines.insert(0, f"# start it with {value!r} for {{{name.removeprefix('arg.')}}}")
        elif name.startswith("env."):
            lines.insert(0, f"# start Python with {name.removeprefix('env.')}={value!r}")
        elif name == "batch_size" or name.startswith("arg."):
            lines.insert(0, f"{name.removeprefix('arg.')} = {value!r}")
    parts: list[Part] = [Paragraph(lead), Listing(lines, "python")] if lines else []
    if config.script and recipe and config.ranks == 1:
        parts += [Paragraph("Until then, this trains with it:"), Listing(_watch_command(config), "sh")]
    return parts


def _watch_command(config: Config) -> list[str]:
    words, allocator = ["profkit watch"], [] if config.allocator == allocators.DEFAULT else ["allocator"]
    for name in (*given_to_script(config), *(["threads"] if config.threads else []), *allocator, "env"):
        value, flag = getattr(config, name), f"--{name.replace('_', '-')}"
        items = [f"{key}={spell('', item)}" for key, item in value.items()] if isinstance(value, dict) else [value]
        words += [f"{flag} {shlex.quote(str(item))}" for item in items]
    words.append(f"{'-m ' if config.script == 'module' else ''}{shlex.quote(config.model)}")
    words += map(shlex.quote, starting.filled(shlex.split(config.args.get(starting.ARGV, "")), config.args))
    lines = [words[0]]
    for word in words[1:]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1]) + len(word) < 72 else [f"{lines[-1]} \\", f"  {word}"]
    return lines
