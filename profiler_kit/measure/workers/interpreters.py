"""The Python that runs a framework's workers: this one, or the one that `--python` names."""

import importlib.util
import shlex
import subprocess
import sys
from pathlib import Path

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import FRAMEWORKS, Framework

_WORKER_NEEDS = ("msgspec", "numpy", "psutil")
_FOR_A_SCRIPT = Framework(backend="", models="", imports=("wrapt",), install=("wrapt",))
_OURS = ("profiler_kit", "profiler_kit_models")
_PROBE = """
import importlib.util, sys
print("missing:", *[name for name in sys.argv[1:] if not importlib.util.find_spec(name)], sys.version_info >= (3, 11))
"""


def require(framework: str, python: str | None, packages: tuple[str, ...] = ()) -> None:
    """Fail, with the command that installs it, on whatever the workers would miss."""
    needs = FRAMEWORKS.get(framework, _FOR_A_SCRIPT)
    missing = _missing(python, (*needs.imports, *_WORKER_NEEDS, *packages))
    if not missing:
        return
    wanted = list(needs.install) if set(missing) & set(needs.imports) else []
    wanted += [name for name in missing if name not in needs.imports]
    command = f"{shlex.quote(python or sys.executable)} -m pip install {' '.join(wanted)}"
    otherwise = "" if python else ", or give --python another environment's interpreter"
    raise ProfkitError(
        f"This run needs {', '.join(missing)}, which {python or 'this environment'} does not have.",
        f"Run `{command}`{otherwise}.",
    )


def _missing(python: str | None, names: tuple[str, ...]) -> list[str]:
    if python is None:
        return [name for name in names if importlib.util.find_spec(name) is None]
    hint = "Give an interpreter of Python 3.11 or later, such as env/bin/python."
    try:
        done = subprocess.run(
            [python, "-c", _PROBE, *names], cwd="/", stdin=subprocess.DEVNULL, capture_output=True, timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProfkitError(f"Cannot run --python {python}: {getattr(error, 'strerror', error)}.", hint) from None
    _, answered, answer = done.stdout.decode(errors="replace").rpartition("missing:")
    if not answered or answer.split()[-1:] != ["True"]:
        raise ProfkitError(f"--python {python} is no Python that profkit can use.", hint)
    return answer.split()[:-1]


def import_path(scratch: Path) -> Path:
    """A folder to import this very profkit from, without the rest of this environment's packages."""
    folder = scratch / "profkit"
    if not folder.exists():
        folder.mkdir()
        for name in _OURS:
            spec = importlib.util.find_spec(name)
            assert spec is not None and spec.origin is not None
            (folder / name).symlink_to(Path(spec.origin).parent)
    return folder
