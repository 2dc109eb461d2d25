"""A script that starts its other ranks itself, as Lightning does, cannot be given settings."""

from pathlib import Path

import pytest
from support.isolated import isolated
from support.program import PROFKIT

pytestmark = pytest.mark.slow

SCRIPT = """
import multiprocessing, os, subprocess, sys, torch
def train(rank):
    torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    model(torch.ones(4)).backward()
    open("trained", "w")
rank = int(os.environ.get("LOCAL_RANK", 0))
if sys.argv[1] == "fork":
    multiprocessing.get_context("fork").Process(target=train, args=[1]).start()
elif not rank:
    subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"})
train(rank)
"""


@pytest.mark.parametrize("how", ["subprocess", "fork"])
def test_a_setting_that_would_reach_one_rank_is_refused_before_any_trains(how):
    Path("train.py").write_text(SCRIPT)
    done = isolated(PROFKIT, "watch", "--no-mlflow", "--precision", "bf16", "train.py", how)
    assert (done.returncode, Path("trained").exists(), "Traceback" in done.stderr) == (2, False, False), done.stderr
    assert "--precision would reach only the first" in " ".join(done.stderr.split()) and "torchrun" in done.stderr
