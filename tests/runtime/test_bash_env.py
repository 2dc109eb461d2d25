"""A bash script that replaces PYTHONPATH is measured, and does what it would do alone."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import profiler_kit
from profiler_kit.core import launch_env
from profiler_kit.core.config import Config, Plan

SCRIPT = """
set -euo pipefail
export PYTHONPATH=src
show exported
(cd $PYTHONPATH; echo "in ${PWD##*/}")
PYTHONPATH=other show prefixed | cat
program=$(command -v show)
A=1 PYTHONPATH="$(echo other)" "${program}" by a variable || echo "code $?"
PYTHONPATH=other show pid >pid & wait; grep -c "^$!" pid
within() { export PYTHONPATH=other; env show in a function; }; within
(unset PYTHONPATH; exec show unset)
bash -c 'echo "inherited $PYTHONPATH"; show in a child'
true last; echo "$_ $FROM_BASH_ENV $(type -t show)"
tidy() { trap 'echo tidied' RETURN; quiet; echo done; }; quiet() { :; }; tidy
"""
SHOW = """#!/bin/sh
[ "$1" = pid ] && echo $$
echo "$* [${PYTHONPATH-}]"
[ "$1" != by ]
"""


def test_each_program_gets_the_hooks_and_the_script_sees_no_difference(monkeypatch):
    Path("src").mkdir()
    Path("show").write_text(SHOW)
    Path("show").chmod(0o755)
    Path("own.sh").write_text("FROM_BASH_ENV=read")
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    monkeypatch.setenv("BASH_ENV", os.path.abspath("own.sh"))
    alone, watched = (
        subprocess.check_output(["bash", "-c", SCRIPT], env=env, text=True, stdin=subprocess.DEVNULL)
        for env in (None, launch_env.environment(Config(model="run.sh"), Plan(), ""))
    )
    hooks = f"[{launch_env.HOOKS_FOLDER}/"
    assert watched.count(hooks) == alone.count("[") == 6
    assert watched.replace(f"{hooks}:", "[").replace(hooks, "[") == alone


@pytest.mark.parametrize("start", ["export PYTHONPATH=src;", "PYTHONPATH=src"])
def test_watch_measures_it(start):
    Path("src").mkdir()
    Path("src/train.py").write_text("def step(): pass\nfor _ in range(12): step()")
    Path("run.sh").write_text(f"{start} {sys.executable} -m train")
    (result,) = profiler_kit.watch("bash run.sh", step_fn="step", mlflow=False, trace=False).results
    assert (result.status, result.timed_steps) == ("ok", 6)
