import shlex
import sys
from pathlib import Path

import pytest
from support.isolated import isolated
from support.program import SCRIPTS, codes

import profiler_kit

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--master-port", "29500"]
WATCH = ["-m", "profiler_kit", "watch", "--no-mlflow"]
PLAIN = str(SCRIPTS / "plain.py")


def test_two_nodes_with_no_shared_folder_give_one_run_that_names_the_straggler():
    nodes = []
    for node in "01":
        Path(node).mkdir()
        place = ["--nnodes", "2", "--node-rank", node]
        command = [*TORCHRUN, *place, *WATCH, "--steps", "12", PLAIN, "--slow-rank", "1", "--epochs", "9999"]
        nodes.append(f"(cd {node} && {shlex.join(command)})")
    done = isolated("sh", "-c", f"{nodes[0]} & {nodes[1]} && wait $!")
    assert done.returncode == 0, done.stderr
    assert not list(Path("1").iterdir()) and done.stderr.count("Step time") == 1

    (result,) = profiler_kit.load_run(runs_dir="0/profkit-runs").results
    fast, slow = result.ranks
    assert (result.config.ranks, result.samples_per_step, result.timed_steps) == (2, 8, 12)
    assert result.phase_ms["data"] == slow.phase_ms["data"] >= 45
    assert fast.phase_ms["communication"] > slow.phase_ms["communication"] == result.exposed_communication_ms
    assert result.samples_per_s == pytest.approx(8000 / slow.step_ms)
    assert result.findings[codes(result).index("straggler")].message.startswith("Rank 1")
    assert [trace.rank for trace in profiler_kit.analyze(fast.trace, slow.trace).traces] == [0, 1]


def test_a_rank_that_dies_is_named_and_the_figures_are_kept():
    done = isolated(*TORCHRUN, "--nproc-per-node", "2", *WATCH, "--no-trace", PLAIN, "--then", "die")
    (result,) = profiler_kit.load_run().results
    assert (done.returncode, result.status, len(result.ranks)) == (1, "crashed", 2)
    assert "Rank 1: The script exited with code 7." in result.message


def test_each_rank_gets_torchruns_sigterm_once():
    script = ["--step-fn", "step", str(SCRIPTS / "signalled.py"), "SIGTERM"]
    start = shlex.join([*TORCHRUN, "--nproc-per-node", "2", *WATCH, *script])
    until = "until [ -e {0}0 -a -e {0}1 ]; do sleep 0.1; done".format
    isolated("sh", "-c", f"{start} & {until('progress')}; kill $!; {until('signals')}; sleep 1; touch stop; wait")
    for rank in "01":
        assert (Path(f"signals{rank}").read_text(), Path(f"checkpoint{rank}").exists()) == ("SIGTERM\n", True)
    assert len(profiler_kit.load_run().results[0].ranks) == 2
