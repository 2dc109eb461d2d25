"""Which code was measured: a file's digest, and its commit."""

import hashlib
import os
import subprocess
from pathlib import Path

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


def _git(folder: Path, *arguments: str) -> str | None:
    try:
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=30,
        )
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() if done.returncode == 0 else None
