"""Runs that releases stored. They are never changed."""

import shutil

from support.program import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"
LATER = ROOT / "tests/fixtures/format-1-later"
"""Of the next release, which added fields."""

LATER_NAMES = ("script", "tensors", "tune")
NAMES = ("one", "comparison", "watched", "ranks", "failed", "torchrun", "interrupted")


def holds(new, old):
    """Whether JSON has all that it had, whatever keys it has gained."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


def copy_runs(release=FORMAT_1):
    shutil.copytree(release / "runs", "profkit-runs")
    shutil.copy(FORMAT_1 / "net.py", "net.py")
