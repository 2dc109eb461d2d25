"""Ranks that a launcher or the script itself starts are followed, get the settings, and are merged."""

import sys
from pathlib import Path

import pytest
from support.isolated import isolated
from support.program import PROFKIT, SCRIPTS, codes

import profiler_kit

pytestmark = pytest.mark.slow

RANKS = str(SCRIPTS / "ranks.py")
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--master-addr", "127.0.0.1", "--nproc-per-node", "2"]
ACCELERATE = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes", "2"]


@pytest.mark.parametrize(
    ("verb", "command"),
    [
        ("watch", ["--no-numerics", *ACCELERATE, RANKS, "launched"]),
        ("watch", ["--no-numerics", RANKS, "lightning"]),
        ("watch", [RANKS, "fork"]),
        ("run", [*TORCHRUN, RANKS, "launched"]),
        ("run", [RANKS, "spawn"]),
    ],
    ids=["accelerate", "lightning", "fork", "torchrun", "spawn"],
)
def test_both_ranks_get_the_setting_and_make_one_result(verb, command):
    steps = ["--trace-after", "2"] if verb == "watch" else ["--steps", "6"]
    done = isolated(PROFKIT, verb, "--no-mlflow", "--precision", "bf16", "--peak-flops", "1T", *steps, *command)
    assert done.returncode == 0, done.stderr + done.stdout
    run = profiler_kit.load_run()
    (result,) = run.results
    output = done.stdout + "".join(log.read_text() for log in Path(run.folder).rglob("*.log"))
    assert all(f"rank {rank} computes in torch.bfloat16" in output for rank in (0, 1))
    assert (result.status, result.config.ranks, result.samples_per_step, result.code.file) == ("ok", 2, 8, RANKS)
    assert result.findings[codes(result).index("straggler")].message.startswith("Rank 1")
    assert [trace.rank for trace in profiler_kit.analyze(*(rank.trace for rank in result.ranks)).traces] == [0, 1]
    assert "ranks.py" in result.label and not list(Path(run.folder).rglob("process-*"))


def test_a_launcher_takes_no_ranks_option(cli):
    done = cli("run", "--ranks", "2", *map(str, TORCHRUN), RANKS)
    assert (done.code, "starts its own ranks" in done.err) == (2, True)
