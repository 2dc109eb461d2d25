"""Which code was measured: a file's digest, and its commit."""

import hashlib
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Code


def code_at(path: Path) -> Code:
    try:
        code = Code(file=str(path), sha256=hashlib.sha256(path.read_bytes()).hexdigest())
    except OSError:
        return Code()
    # An ignored file, as in a virtual environment inside a project, is no part of that project's commit.
    if _git(path.parent, "check-ignore", path.name) is None and (commit := _git(path.parent, "rev-parse", "HEAD")):
        code.git_commit = commit
        tracked = bool(_git(path.parent, "ls-files", "--", path.name))
        code.git_clean = tracked and _git(path.parent, "status", "--porcelain", "--untracked-files=no") == ""
    return code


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
