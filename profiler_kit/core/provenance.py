"""Which code was measured: a file's digest, and its commit."""

import hashlib
import os
import re
import subprocess
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Code


def code_at(path: Path) -> Code:
    try:
        code = Code(project=path.absolute().parent.name, file=str(path), sha256=digest(path))
    except OSError:
        return Code()
    # An ignored file, as in a virtual environment inside a project, is no part of that project's commit.
    if _git(path.parent, "check-ignore", path.name) is None and (commit := _git(path.parent, "rev-parse", "HEAD")):
        code.git_commit = commit
        # Clones lie in folders of any name, and a shallow one has no first commit to go by.
        home = _git(path.parent, "remote", "get-url", "origin") or _git(path.parent, "rev-parse", "--show-toplevel")
        code.project = re.split(r"[/:]", (home or "").rstrip("/"))[-1].removesuffix(".git")
        tracked = bool(_git(path.parent, "ls-files", "--", path.name))
        code.git_clean = tracked and _git(path.parent, "status", "--porcelain", "--untracked-files=no") == ""
    return code


def is_installed(path: str | Path) -> bool:
    """Whether a file belongs to an installed package. `sys.prefix` cannot tell: a project may lie below it too."""
    if {"site-packages", "dist-packages"} & {*os.fspath(path).split(os.sep)}:  # Most of a framework's thousands.
        return True
    path = Path(path)
    standard = Path(os.__file__).parent
    # `pip install -e git+...` clones into a virtual environment's `src`.
    clones = Path(sys.prefix, "src")
    if sys.prefix != sys.base_prefix and any(
        x.parent == clones and (x / ".git").exists() for x in (path, *path.parents)
    ):
        return True
    in_python = path.is_relative_to(standard) or (path.parent == standard.parent and path.suffix == ".zip")
    return in_python or path == Path(sysconfig.get_path("scripts"))


def imported_modules() -> dict[str, str]:
    """A short digest of each module in this process that is the user's own."""
    found, standard = dict[str, str](), os.path.dirname(os.__file__) + os.sep
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        # Quickly, since a trial's loader gains on it meanwhile.
        if not isinstance(file, str) or "-packages/" in file or file.startswith(standard):
            continue
        if name.partition(".")[0] not in ("profiler_kit", "__main__", "__mp_main__") and not is_installed(file):
            with suppress(OSError):
                found[name] = digest(Path(file))[:12]
    return found


def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def git(folder: Path, *arguments: str, env: dict[str, str] | None = None, timeout_s: float | None = None) -> str:
    env = os.environ | {"GIT_OPTIONAL_LOCKS": "0"} | (env or {})
    try:
        done = subprocess.run(["git", *arguments], cwd=folder, env=env, capture_output=True, timeout=timeout_s)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ProfkitError(f"Cannot run git: {getattr(error, 'strerror', error)}.") from None
    if done.returncode:
        raise ProfkitError(f"git says: {done.stderr.decode(errors='replace').strip()}")
    return os.fsdecode(done.stdout)


def _git(folder: Path, *arguments: str) -> str | None:
    with suppress(ProfkitError):
        return git(folder, *arguments, timeout_s=30).strip()
    return None
