"""From a script and one value of each axis to a job."""

import itertools
import os
import re
import shutil
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.analysis.results import measurement_of
from profiler_kit.core import shell, values
from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import UNKNOWN, Config, script_config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.core.launch_env import ARGV, PLACEHOLDER, filled
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.result import Result, Run, Script
from profiler_kit.core.secrets import HIDDEN, Secrets
from profiler_kit.measure.request.machines import Machines
from profiler_kit.measure.request.stored_secrets import arguments_with_secrets, with_secrets
from profiler_kit.measure.request.study import ScriptCall, Study
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers import interpreters

_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")


def check_exists(call: ScriptCall, command: str) -> None:
    target = call.target
    if call.module:
        if not all(part.isidentifier() for part in target.split(".")) or target.endswith(".py"):
            raise ProfkitError(f"{target!r} is not a module's name.", "For a file, leave out --module.")
        return
    if target.endswith(".ipynb"):
        hint = "Put its loop inside `with profiler_kit.Profiler() as profiler:`, or export it as a script."
        raise ProfkitError(f"{target} is a notebook, which profkit cannot start.", hint)
    if os.path.exists(target) if call.kind == "file" else shutil.which(target):
        return
    if os.path.isfile(target):
        raise ProfkitError(f"{target} is no Python script, and a shell would not start it.", f"Write `bash {target}`.")
    if re.match(r"\w+=", target):
        raise ProfkitError(f"There is no command {target.partition('=')[0]}=....", "Write `env` before a variable.")
    others = list(map(str, Path(target).parent.glob("*.py")))
    otherwise = "For a module, add -m." if command == "watch" else "For a module add --module, and for a model -m."
    if call.kind == "file":
        raise ProfkitError(f"There is no script {target}.", values.suggest(target, others, otherwise))
    otherwise = f"Activate the environment that has it. {otherwise}"
    raise ProfkitError(f"There is no script or command {target}.", values.suggest(target, others, otherwise))


def models(study: Study) -> list[Any]:
    assert study.script
    check_exists(study.script, "run")
    is_command = study.script.kind == "command"
    if "ranks" in study.axes and is_command and os.path.basename(study.script.target) in _LAUNCHERS:
        hint = "Leave out --ranks. To compare counts, write `--arg n=1,2 torchrun --nproc-per-node {n} train.py`."
        raise ProfkitError(f"{study.script.target} starts its own ranks.", hint)
    if python := study.plan.python.get(DEFAULT_FRAMEWORK):
        if is_command:
            raise ProfkitError("A command chooses its own Python.", "Leave out --python, and name it in the command.")
        interpreters.require(UNKNOWN, python)
    return [study.script]


def job(call: ScriptCall, choice: dict[str, Any], study: Study, machines: Machines) -> Job:
    config = config_of(call, choice, script=call.kind, **study.fixed)
    measurement = Measurement(config=without_secrets(call, config), study=study.name, plan=study.plan)
    return Job(config, source_of(call, config, torchrun="ranks" in study.axes), measurement, call=call)


def stored_job(run: Run, result: Result, machines: Machines) -> Job:
    assert run.script
    config = structs.replace(with_secrets(result.config, str), framework=UNKNOWN, device=UNKNOWN, batch_size=None)
    target = run.script.program or config.model
    call = ScriptCall(target, arguments_with_secrets(run.script.arguments), config.script == "module")
    if not (call.module or (shutil.which(target) if run.script.program else os.path.exists(target))):
        hint = "Resume from the folder in which the run began, and in the same environment."
        raise ProfkitError(f"There is no {'command' if run.script.program else 'script'} {target}.", hint)
    source = source_of(call, config, torchrun=run.script.torchrun)
    if result.code and not config.revision:
        source = structs.replace(source, trained_in=result.code.file)
    return Job(config, source, measurement_of(result), call=call)


def stored(call: ScriptCall, **how: Any) -> Script:
    program = call.target if call.kind == "command" else None
    return Script(program=program, arguments=Secrets().hide_arguments(call.arguments), **how)


def stored_script(jobs: list[Job]) -> Script:
    assert jobs[-1].call
    return stored(jobs[-1].call, torchrun=any(job.source.torchrun for job in jobs))


def source_like(job: Job, config: Config) -> Source:
    assert job.call
    return source_of(job.call, config, torchrun=job.source.torchrun)


def file_of(job: Job) -> str | None:
    target = job.source.target
    is_shell_script = job.config.script == "command" and target.endswith(".sh") and "/" in target
    return target if job.config.script == "file" or is_shell_script else None


def config_of(call: ScriptCall, choice: dict[str, Any], **fixed: Any) -> Config:
    """`choice` has a value for each axis that was given, by its flat name."""
    keyed: dict[str, dict[str, Any]] = {"arg": {}, "set": {}, "env": {}}
    for name, value in choice.items():
        kind, _, key = name.partition(".")
        if key and (kind == "arg" or value != AS_IS):
            keyed[kind][key] = value
    if any("\0" in argument for argument in call.arguments):
        raise ProfkitError("An argument of the script holds a NUL character, which no program can be given.")
    used = {name for argument in call.arguments for name in PLACEHOLDER.findall(argument)}
    for name in keyed["arg"]:
        if name == ARGV:
            raise ProfkitError(f"--arg cannot be named {ARGV}.", "Give it another name.")
        if name not in used:
            example = f"{shell.quote(call.target)} --{name.replace('_', '-')} {{{name}}}"
            hint = f"Write {{{name}}} where its value goes, as in `{example}`."
            raise ProfkitError(f"No argument of the script uses --arg {name}.", values.suggest(name, used, hint))
    words, name = Secrets().hide_arguments(call.arguments), call.target
    if call.kind == "command":
        name = _script_in(words := [call.target, *words])
    shown = {ARGV: " ".join(map(_quoted, words))} if words else {}
    axes = {name: value for name, value in choice.items() if name in AXES}
    return script_config(name, **axes, **fixed, args=keyed["arg"] | shown, set=keyed["set"], env=keyed["env"])


def _script_in(command: list[str]) -> str:
    """What to call a command in labels and lists: the first file or module that it names, or else its program."""
    program = os.path.basename(command[0])
    for before, word in itertools.pairwise(["", *command]):
        if before == "-m" and program.startswith(("python", *_LAUNCHERS)) and not word.startswith("torch."):
            return word
        if file := re.search(r"(?<![\w./-])[\w./-]+\.(py|sh)(?!\S)", word):
            return file[0]
    return " ".join([program, *(word for word in command[1:2] if re.fullmatch("[a-z]+", word))])


def _quoted(argument: str) -> str:
    return argument if re.fullmatch(r"\{\w+\}", argument) else shell.quote(argument)


def without_secrets(call: ScriptCall, config: Config) -> Config:
    """Also without those that only their place shows to be secrets, as in `--arg t=... train.py --token {t}`."""
    secrets = Secrets()
    shown = config.without_secrets(secrets)
    arguments = filled(call.arguments, config.args)
    stored = dict(zip(arguments, secrets.hide_arguments(arguments), strict=True))
    taken_out = [
        key
        for key, value in config.args.items()
        for argument in filled([each for each in call.arguments if f"{{{key}}}" in each], config.args)
        if shown.args[key] == value and str(value) not in stored[argument]
    ]
    return structs.replace(shown, args=shown.args | dict.fromkeys(taken_out, HIDDEN))


def source_of(call: ScriptCall, config: Config, *, torchrun: bool) -> Source:
    arguments = filled(call.arguments, config.args)
    if re.search("[\ud800-\udfff]", "".join(arguments)):
        raise ProfkitError("An argument of the script is not UTF-8 text.", "If it names a file, rename or link that.")
    return Source(target=call.target, arguments=arguments, torchrun=torchrun, cwd=os.getcwd())
