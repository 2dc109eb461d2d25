"""What both sides need to start a user's script with our hooks in it."""

import os
import re
import sys
from pathlib import Path
from typing import Any

from profiler_kit.core.config import Config

ARGV = "argv"
"""Under this key a config's `args` show the script's arguments, as they were typed."""

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def filled(arguments: list[str], args: dict[str, Any]) -> list[str]:
    """With each `{NAME}` replaced. An empty value leaves its argument out, so `--arg amp=,--amp` tries a flag."""
    given = {name: value for name, value in args.items() if name != ARGV}
    new = [PLACEHOLDER.sub(lambda found: str(given.get(found[1], found[0])), each) for each in arguments]
    return [each for each, old in zip(new, arguments, strict=True) if each or not old]


def command(target: str, arguments: list[str], *, module: bool) -> list[str]:
    return [sys.executable, *(["-m"] if module else []), target, *arguments]


def environment(target: str, config: Config, *, module: bool, **given: Any) -> dict[str, str]:
    """Python imports a `sitecustomize` before the script, which then runs as the real `__main__`. It gets `given`."""
    env, threads = os.environ | config.env, config.threads
    folder, path = Path(__file__).parents[1] / "runtime/startup", env.get("PYTHONPATH")
    home = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    counts = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "TF_NUM_INTRAOP_THREADS"), str(threads))
    return {
        **env,
        **(counts if threads else {}),
        "PYTHONPATH": os.pathsep.join(filter(None, [str(folder), path])),
        "PROFKIT_WATCH": repr({"home": home, "path": path, **given}),
    }
