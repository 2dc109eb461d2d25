"""The gate on a script whose later steps differ, and the changed lines that never ran."""

import subprocess
from pathlib import Path

import profiler_kit
from profiler_kit.measure.request.changed_lines import statements_at
from profiler_kit.reports import runs, terminal

BEFORE = """import multiprocessing, threading, time
def step(number):
    time.sleep(0.005)
if __name__ == "__main__":
    for number in range(1, 100000):
        step(number)
"""
AFTER = """import multiprocessing, threading, time
def in_a_worker():
    return 1
def in_a_thread():
    return 2
def step(number):
    time.sleep(0.005)
    if number == 60:
        time.sleep(2)
    if number < 0:
        # Never.
        print("negative",
              number)

        print("still")
if __name__ == "__main__":
    threading.Thread(target=in_a_thread).start()
    (worker := multiprocessing.get_context("spawn").Process(target=in_a_worker)).start()
    worker.join()
    for number in range(1, 100000):
        step(number)
"""


def test_the_gate_finds_a_later_long_step_and_names_the_lines_that_never_ran():
    Path("train.py").write_text(BEFORE)
    for arguments in (
        ["init", "-q"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "x"],
    ):
        subprocess.run(["git", *arguments], check=True)
    Path("train.py").write_text(AFTER)
    Path("new.py").write_text("'''Words.'''\nx = 1\n")
    Path("notes.txt").write_text("x = 1\n")
    options = {"step_fn": "step", "time": 2, "rounds": 5, "mlflow": False, "trace": False}
    run = profiler_kit.run(script="train.py", against="HEAD", fail_slower="5%", **options)
    new, said = run.results[1], " ".join(terminal.render(runs.describe(run)).split())
    assert (new.comparison.verdict, new.comparison.steps_to_settle) == ("unclear", 60)
    assert (new.coverage.first_step, new.coverage.found.steps) == (7, [60]) and new.coverage.last_step < 60
    assert "Timed: steps 7 to" in said and "are not judged: train.py:12-15, new.py:2." in said


def test_only_statements_that_python_runs_count_as_changed():
    source = b'''def f(a,
      b):
    """Words."""
    global c
    if a:
        c = [
            # Why.
            1, 2,
        ]
    else:
        return b
@numba.njit
def g():
    return 1
'''
    assert statements_at(source, {3, 4, 7, 10, 14}) == []
    assert statements_at(source, {2, 8, 11, 12}) == [(1, 2), (6, 9), (11, 11), (12, 13)]
    assert statements_at(b"print 'old'", {1}) == []
