"""What to say about the best config, and how to apply it."""

import os
import re

from msgspec import structs

from profiler_kit.analysis.comparison import is_wrong
from profiler_kit.core import allocators, launch_env, secrets, shell
from profiler_kit.core.config import Config, given_to_script, script_config, spell, varying
from profiler_kit.core.edits import Patched, new_arguments, split_options
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.result import Best, Run, Script
from profiler_kit.core.search import changes_training, label
from profiler_kit.reports.document import Listing, Paragraph, Part, Patch
from profiler_kit.reports.numerics import what_agrees
from profiler_kit.reports.text import joined

SMALL_PATCH = 6
"""Lines. Of a larger one the terminal shows only the new lines."""


def recommend(run: Run, best: Best, names: dict[int, str]) -> list[Part]:
    result = run.results[best.best]
    if any(run.results[index].config.revision for index in names):
        return []  # Two commits are no settings to choose between.
    text = f"Best: #{best.best + 1}, {names[best.best]}"
    if result.comparison:
        text += f", at {result.comparison.speedup:.2f}x the baseline's throughput."
    else:
        correct = "correct " if any(is_wrong(run.results[index]) for index in names) else ""
        text += f", the baseline: no {correct}config is shown to be faster."
    if best.ties:
        text += f" The measurements do not rule out a tie with {joined(f'#{index + 1}' for index in best.ties)}."
    baseline = run.results[best.baseline].config
    if result.numerics and result.numerics.ok:
        text += f" It {what_agrees(result.numerics, is_script=bool(result.config.script))}."
    elif result.numerics:  # In a run that an earlier release stored.
        text += " Its numerics could not be checked."
    changes = {name: result.config.settings().get(name) for name in varying([baseline, result.config])}
    if own := [name.removeprefix("arg.") for name, value in changes.items() if changes_training(name, value)]:
        text += f" Changing {joined(own)} may change the training, and that is not checked."
    applies = result.comparison and result.config.framework == baseline.framework
    lead = f"To apply #{best.best + 1}:"
    return [
        Paragraph(text),
        *(how_to_apply(run, baseline, result.config, result.recipe, lead, best.best) if applies else []),
    ]


def how_to_apply(
    run: Run, baseline: Config, config: Config, recipe: list[str], lead: str, index: int | None = None
) -> list[Part]:
    """The lines that apply a config in the user's code. Empty where there is none to change.

    `index` is that of its result, once the config is confirmed.
    """
    exports, code = allocators.split(recipe)
    given = run.script.arguments if run.script else []
    arguments, code = split_options(code, given) if run.script else (given, code)
    if (patched := run.patched) and run.script and patched.result == index and (run.patch or not patched.has_edits):
        return [Paragraph(lead), *_edits(code, patched), *_patch_commands(run, run.script, config, patched)]
    settings = config.settings()
    changed = {name: settings[name] for name in varying([baseline, config]) if settings.get(name) is not None}
    script = run.script if config.script else None
    plain = _plain_command(config, structs.replace(script, arguments=arguments), {}) if script else []
    # The code comes from a config's own trial, which the leader of a search that was cut short may not have had.
    without_code = ("threads", "batch_size", "arg.", "env.")
    missing = [x for x in changed if not x.startswith(without_code)] if index is None and not recipe else []
    if script and missing:
        return _commands(lead, [], _watch_command(config, script))
    if script and not code:
        return _commands(lead, exports, plain) if changed or exports else []
    variables = {key: _restored(key, value) for key, value in config.env.items() if f"env.{key}" in changed}
    exports += [f"export {key}={shell.quote(value)}" for key, value in variables.items()]
    for name, value in changed.items():
        if name == "threads" and config.framework in FRAMEWORKS:
            code = [FRAMEWORKS[config.framework].threads_code.format(value), *code]
        elif not script and (name == "batch_size" or name.startswith("arg.")):
            code = [f"{name.removeprefix('arg.')} = {value!r}", *code]
    parts: list[Part] = [Listing(exports, "sh"), *_secrets_in([*variables.values()])] if exports else []
    parts += [Listing(code, "python")] if code else []
    if missing:
        parts.append(Paragraph(f"The code for {label({x: changed[x] for x in missing})} comes with the finished run."))
    has_ranks = script and script.torchrun and config.ranks > 1
    if script and (has_ranks or arguments != given):
        parts += _commands("Then this trains with it:", [], plain)
    if script and not has_ranks:
        parts += _commands("Or, with no edits, this trains with it:", [], _watch_command(config, script))
    return [Paragraph(lead), *parts] if parts else []


def _edits(code: list[str], patched: Patched) -> list[Part]:
    if patched.diff:
        is_small = 0 < len(patched.changed_lines) <= SMALL_PATCH
        lines = [*patched.changed_lines, *(f"# {each}" for each in patched.caveats)] if is_small else code
        return [Patch(lines, "diff" if is_small else "python", diff=patched.diff, caveats=patched.caveats)]
    if patched.has_edits:
        return [Listing(code, "python")]
    return [Paragraph(each, quiet=True) for each in patched.caveats]


def _patch_commands(run: Run, script: Script, config: Config, patched: Patched) -> list[Part]:
    script = structs.replace(script, arguments=new_arguments(script.arguments, patched.arguments))
    if patched.left_out:
        as_written = script_config("")
        rest = structs.replace(config, **{name: getattr(as_written, name) for name in patched.settings})
        words = _watch_command(rest, script)
    else:
        words = _plain_command(config, script, patched.environment)
    if not run.patch:
        return _commands("The code can stay as it is. This trains with it:", [], words)
    path = os.path.abspath(run.patch)
    path = path if patched.folder else path.removeprefix(os.path.join(os.getcwd(), ""))
    apply = ["git", *(["-C", patched.folder] if patched.folder else []), "apply", re.sub("^-", "./-", path)]
    proof = "The speed-up is of the settings as profkit applies them. The patched script was run, but not timed."
    lead = "This makes the patched script that was timed" if run.tuning else f"{proof} This makes the edits"
    return _commands(f"{lead}, and trains with it:", [" ".join(map(shell.quote, apply))], words)


def _commands(lead: str, first: list[str], words: list[str]) -> list[Part]:
    return [Paragraph(lead), Listing([*first, *_in_lines(words)], "sh"), *_secrets_in(words)]


def _secrets_in(words: list[str]) -> list[Part]:
    names = dict.fromkeys(name for word in words for name in shell.variables_in(word))
    return [Paragraph(f"Secrets are left out of it. Set {joined(names)} first.")] if names else []


def _restored(key: str, value: object) -> str:
    return shell.variable(name) if (name := secrets.variable_for(key, value)) else str(value)


def _script_words(config: Config, stored: Script) -> list[str]:
    args = {key: _restored(key, value) for key, value in config.args.items()}
    script = [*(["-m"] if config.script == "module" else []), stored.program or config.model]
    return script + launch_env.filled(secrets.with_variables(stored.arguments), args)


def _plain_command(config: Config, stored: Script, allocator: dict[str, str]) -> list[str]:
    """What starts the script without profkit."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS") if config.threads else (), str(config.threads))
    variables = [f"{key}={_restored(key, value)}" for key, value in (config.env | threads | allocator).items()]
    launcher = ["torchrun", "--nproc-per-node", str(config.ranks)] if stored.torchrun else ["python"]
    launcher = [] if stored.program and not stored.torchrun else [*launcher, *["--no-python"] * bool(stored.program)]
    return [*(["env", *variables] if variables else []), *launcher, *_script_words(config, stored)]


def _watch_command(config: Config, stored: Script) -> list[str]:
    before, options = [], ["--inference"] if config.inference else []
    allocator = [] if config.allocator == allocators.DEFAULT else ["allocator"]
    for name in (*given_to_script(config), *(["threads"] if config.threads else []), *allocator):
        value, flag = getattr(config, name), f"--{name.replace('_', '-')}"
        items = [f"{key}={spell('', item)}" for key, item in value.items()] if isinstance(value, dict) else [value]
        options += [word for item in items for word in (flag, str(item))]
    for key, value in config.env.items():
        if re.fullmatch(r"[\w.:/=+-]*", value):
            options += ["--env", f"{key}={value}"]
        else:  # --env would read commas and quotes as those of a list.
            before.append(f"{key}={_restored(key, value)}")
    launcher = ["torchrun", "--nproc-per-node", str(config.ranks)] if stored.torchrun and config.ranks > 1 else []
    script = _script_words(config, stored)
    return [*(["env", *before] if before else []), "profkit", "watch", *options, *launcher, *script]


def _in_lines(command: list[str]) -> list[str]:
    words: list[str] = []
    for word in map(shell.quote, command):  # An option stays on one line with its value.
        is_value = words and re.fullmatch(r"--[\w-]+", words[-1]) and not word.startswith("-")
        words[len(words) - bool(is_value) :] = [f"{words[-1]} {word}" if is_value else word]
    lines = [words[0]]
    for word in words[1:]:
        lines[-1:] = [f"{lines[-1]} {word}"] if len(lines[-1]) + len(word) < 72 else [f"{lines[-1]} \\", f"  {word}"]
    return lines
