"""`profkit doctor --verify`."""

from pathlib import Path

import pytest

import profiler_kit
from profiler_kit.measure.commands.verify import Verifier


def test_this_cpu_gives_the_known_answers(cli):
    done = cli("doctor", "--verify", "--quick", "--device", "cpu")
    assert (done.code, done.out.count(" ok\n")) == (0, 14), done.out
    assert "torch" in Path("profkit-verify.md").read_text()


@pytest.mark.usefixtures("shared_launcher")
def test_a_wrong_clock_is_caught():
    Path("sitecustomize.py").write_text("import time; time.perf_counter_ns = lambda: int(time.monotonic() * 0.7e9)")

    def run(*arguments, **options):
        return profiler_kit.run(*arguments, env={"PYTHONPATH": str(Path.cwd())}, **options)

    figures = Verifier(run, profiler_kit.watch, profiler_kit.memory, "runs", "cpu", quick=True).figures()
    statuses = {figure.name: figure.status for figure in (next(figures) for _ in range(7))}
    assert statuses["backward of known length"] == statuses["step against the wall clock"] == "miss"
