"""What both sides need to start a user's command with our hooks in every Python below it."""

import os
import re
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil

from profiler_kit.core.config import Config, Plan, ScriptKind
from profiler_kit.core.errors import ProfkitError

HOOKS_FOLDER = str(Path(__file__).parents[1] / "runtime/startup")
BASH_ENV = f"{HOOKS_FOLDER}/bash_env.sh"
NO_FRAMEWORK = (
    "It imported neither torch nor Keras nor Paddle, in any Python that profkit could follow. For another framework, "
    "put one step into a function and name it with --step-fn."
)
CHECK_HOOKS_EVERY_S = 2.0

ARGV = "argv"
"""Under this key a config's `args` show the script's arguments, as they were typed."""

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def filled(arguments: list[str], args: dict[str, Any]) -> list[str]:
    """With each `{NAME}` replaced. An empty value leaves its argument out, so `--arg amp=,--amp` tries a flag."""
    given = {name: value for name, value in args.items() if name != ARGV}
    new = [PLACEHOLDER.sub(lambda found: str(given.get(found[1], found[0])), each) for each in arguments]
    return [each for each, old in zip(new, arguments, strict=True) if each or not old]


def command(kind: ScriptKind, target: str, arguments: list[str]) -> list[str]:
    return [*{"file": [sys.executable], "module": [sys.executable, "-m"], "command": []}[kind], target, *arguments]


def environment(config: Config, plan: Plan, address: str, **given: Any) -> dict[str, str]:
    """Each Python imports our `sitecustomize` first, which reads `given` and connects to `address`."""
    env, threads = os.environ | config.env, config.threads
    counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), str(threads))
    specs = map(find_spec, ("profiler_kit", "wrapt", "msgspec", "psutil"))
    packages = list(dict.fromkeys(str(Path(str(spec and spec.origin)).resolve().parents[1]) for spec in specs))
    # A function that --step-fn names may be of any framework, so no import is waited for.
    given |= {"address": address, "at_once": bool(plan.step_fn), "packages": packages, "python": sys.executable}
    if env.get("BASH_ENV") not in (None, BASH_ENV):  # Ours reads the user's.
        env["PROFKIT_BASH_ENV"] = env["BASH_ENV"]
    return {
        **env,
        **(counts if threads else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [HOOKS_FOLDER, env.get("PYTHONPATH")])),
        "BASH_ENV": BASH_ENV,
        "PROFKIT_WATCH": repr(given),
    }


def cannot_start(program: str, error: OSError) -> ProfkitError:
    hint = "A script needs a first line such as #!/bin/sh that names an installed program, and the right to be run."
    return ProfkitError(f"Cannot start {program}: {error.strerror}.", hint)


def why_unhooked(pid: int, *, itself: bool) -> str | None:
    """Whether a process below that one runs torch without our hooks, and why. Only Linux tells."""
    with suppress(psutil.Error):
        for process in [top := psutil.Process(pid)] * itself + top.children(recursive=True):
            with suppress(psutil.Error, OSError):
                if (why := _why_unhooked(process)) and b"libtorch_python" in Path(
                    f"/proc/{process.pid}/maps"
                ).read_bytes():
                    return f"A Python below the command runs torch without profkit's hooks: {why}"
    return None


def _why_unhooked(process: psutil.Process) -> str | None:
    env = process.environ()
    if "PATH" in env and HOOKS_FOLDER not in env.get("PYTHONPATH", ""):  # A process may overwrite all with its title.
        return "its PYTHONPATH was replaced. Add to that instead, as in PYTHONPATH=src:$PYTHONPATH."
    for option in process.cmdline()[1:]:
        if not re.fullmatch("-[bBdEiIOPqsSuv]+", option):
            break
        if {*option} & {*"EIS"}:
            return f"it was started with {option}. Leave that out."
    return None
