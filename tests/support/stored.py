"""Runs that the release of format 1 stored. They are never changed."""

import shutil

from support.program import ROOT

FORMAT_1 = ROOT / "tests/fixtures/format-1"
NAMES = ("one", "comparison", "watched", "ranks", "failed", "torchrun", "interrupted")


def copy_runs():
    shutil.copytree(FORMAT_1 / "runs", "profkit-runs")
    shutil.copy(FORMAT_1 / "net.py", "net.py")
