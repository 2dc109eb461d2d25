"""The installed `profkit` program, and the processes that it leaves."""

import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

PROFKIT = str(Path(sys.executable).with_name("profkit"))
ROOT = Path(__file__).parents[2]
TOYS = str(Path(__file__).with_name("toys.py"))
SCRIPTS = Path(__file__).with_name("scripts")
MARK = "PROFKIT_TEST"
GPU_TOYS = str(Path(__file__).with_name("gpu_toys.py"))
KERAS_TOYS = str(Path(__file__).with_name("keras_toys.py"))
PADDLE_TOYS = str(Path(__file__).with_name("paddle_toys.py"))


def profkit(*arguments, cwd, **env):
    return subprocess.run([PROFKIT, *arguments], cwd=cwd, env=os.environ | env, capture_output=True, text=True)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)
    return found


def still_running(processes):
    alive = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                alive.append(process)
    return alive


def codes(result):
    return [finding.code for finding in result.findings]


def marked_processes(mark):
    """Those that carry PROFKIT_TEST=mark in their environment, however they were started."""
    found = [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(MARK) == mark]
    return still_running(found)
