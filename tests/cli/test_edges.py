"""Full disks, other platforms, and values as people type them."""

import csv
import errno
import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import PROFKIT
from support.stored import copy_runs

from profiler_kit import ProfkitError, load_run
from profiler_kit.core.options import read_options
from profiler_kit.measure.workers import host


def test_a_full_disk_leaves_the_old_output_whole_and_is_no_success(cli, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("models.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    done = cli("models", "-o", "models.json")
    assert (done.code, "unet" in done.out, os.listdir(), Path("models.json").read_text()) == (
        4,
        True,
        ["models.json"],
        "old",
    )


@pytest.mark.parametrize(("argument", "code"), [("models", 4), ("--help", 1)])
def test_standard_output_on_a_full_disk_gets_a_message(argument, code):
    with open("/dev/full", "w") as full:
        done = subprocess.run([PROFKIT, argument], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, "No space left" in done.stderr, "Traceback" in done.stderr) == (code, True, False)


@pytest.mark.parametrize("given", [{"batch_size": "1,024"}, {"batch_size": "64,2,048"}, {"arg": "vocab=50,000"}])
def test_a_comma_for_thousands_is_not_taken_for_a_list(given):
    with pytest.raises(ProfkitError, match="ambiguous"):
        read_options("run", given)


def test_where_there_is_no_list_a_comma_for_thousands_is_fine():
    assert read_options("run", {"steps": "1,000", "batch_size": "1,128"}) == {"steps": 1000, "batch_size": [1, 128]}


def test_the_lists_csv_has_plain_tags_and_the_mlflow_id(cli):
    copy_runs()
    rows = {row["name"]: row for row in csv.DictReader(io.StringIO(cli("list", "--format", "csv").out))}
    assert "team=vision" in {row["tags"] for row in rows.values()}
    assert rows["comparison"]["mlflow_run_id"] == load_run("comparison").mlflow.parent_run_id


def test_runs_and_traces_open_without_what_windows_lacks():
    copy_runs()
    program = """
import enum, psutil, signal, sys
signal.Signals = enum.IntEnum("Signals", {"SIGINT": 2, "SIGTERM": 15})
del signal.SIGHUP, signal.SIGKILL, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH
sys.modules |= dict.fromkeys(["fcntl", "resource"])
from profiler_kit.cli.main import main
from profiler_kit.measure.workers import host
host.sys = type("sys", (), {"platform": "win32"})
main()
"""
    for arguments, said in (
        (["show", "one"], "Step"),
        (["analyze", "one"], "Step"),
        (["watch", "x.py"], "WSL"),
        (["run", "-m", "unet", "--no-mlflow"], "WSL"),
    ):
        done = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
        assert said in done.stdout + done.stderr and "Traceback" not in done.stderr, done.stderr


def test_arm_cpus_have_names_that_tell_them_apart(monkeypatch):
    names = []
    for part in ("0xd0c", "0xd40", "0xabc"):
        monkeypatch.setattr(
            Path, "read_text", lambda _, part=part: f"CPU implementer\t: 0x41\nCPU part\t: {part}\n" * 2
        )
        names.append(host.cpu_name())
    assert names == ["Arm Neoverse N1", "Arm Neoverse V1", "Arm core 0x41 0xabc"]


@pytest.mark.parametrize("command", ["run", "watch"])
@pytest.mark.slow
def test_our_option_after_the_script_is_pointed_out(cli, command):
    Path("train.py").write_text("import argparse; argparse.ArgumentParser().parse_args()")
    assert "--steps came after the script" in cli(command, "--no-mlflow", "train.py", "--steps", "2").err


def test_memory_says_what_to_give_in_place_of_a_script(cli):
    done = cli("memory", "train.py")
    assert (done.code, "file.py:function" in done.err) == (2, True)
