"""What each command prints for fixed input. After a change that is meant, run with PROFKIT_UPDATE_GOLDEN=1."""

import gzip
import os
import re
from pathlib import Path

import pytest
from support.program import ROOT
from support.stored import LATER, LATER_NAMES, NAMES, copy_runs
from support.traces import gpu_step, host, launched, mark, work, write

FORMATS = {"table": "txt", "markdown": "md", "csv": "csv", "json": "json.gz", "html": "html.gz"}
COMMANDS = {
    **{f"show-{name}": f"show {name}" for name in NAMES},
    "compare": "compare comparison ranks --tolerance 5% --fail-slower 10%",
    "compare-watched": "compare watched torchrun",
    "list": "list --local",
    "list-where": "list --where team=vision",
    "history": "history comparison --config 2",
    "models": "models",
    "analyze-run": "analyze ranks --top 4",
    "analyze-gpu": "analyze gpu.json",
    "analyze-against": "analyze gpu.json --against faster.json",
    "analyze-ranks": "analyze job",
    "analyze-findings": "analyze troubled.json cut.json",
}


@pytest.fixture
def inputs():
    copy_runs()
    write(gpu_step(), "gpu.json")
    write(gpu_step(conv_us=100), "faster.json")
    for rank, compute_us in enumerate((500, 900)):
        events = [work("gemm", 0, compute_us), work("ncclKernel_AllReduce", compute_us, 1000 - compute_us)]
        write(events, f"job/{rank}.json", distributedInfo={"rank": rank})
    troubled = [
        mark("ProfilerStep#1", 0, 1000),
        mark("data", 0, 300),
        *(event for at in range(0, 1000, 50) for event in launched("nchwToNhwcKernel", at, at + 2, 5)),
        host("aten::item", 400, 200),
        host("cudaStreamSynchronize", 410, 150, "cuda_runtime"),
        mark("Optimizer.step#Adam.step", 700, 300),
        host("aten::mul_", 700, 300),
        host("Torch-Compiled Region: 0/0", 310, 30),
        host("Torch-Compiled Region: 1/0", 320, 10),
    ]
    write(troubled, "troubled.json")
    Path("cut.json").write_bytes(Path("troubled.json").read_bytes()[:-40])


def assert_golden(name, text):
    here = "(?:<wbr>)?".join(map(re.escape, os.getcwd()))  # A page marks where a path may break.
    path, text = ROOT / "tests/golden" / name, re.sub(here, "/here", text)
    packed = path.suffix == ".gz"
    if os.environ.get("PROFKIT_UPDATE_GOLDEN"):
        path.write_bytes(gzip.compress(text.encode(), mtime=0) if packed else text.encode())
    assert text.splitlines() == (gzip.decompress if packed else bytes)(path.read_bytes()).decode().splitlines()


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", COMMANDS)
def test_results(cli, name, format):
    done = cli(*COMMANDS[name].split(), "--format", format)
    assert_golden(f"{name}.{FORMATS[format]}", f"{done.out}exit {done.code}\n")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", LATER_NAMES)
def test_scripts_tensors_and_searches(cli, name, format):
    copy_runs(LATER)
    done = cli("show", name, "--format", format)
    assert_golden(f"show-{name}.{FORMATS[format]}", f"{done.out}exit {done.code}\n")


@pytest.mark.parametrize(
    "command",
    [
        "",
        "run",
        "tune",
        "watch",
        "memory",
        "compare",
        "analyze",
        "list",
        "show",
        "history",
        "ui",
        "sync",
        "models",
        "doctor",
    ],
)
def test_options(cli, command):
    assert_golden(f"help-{command or 'profkit'}.txt", cli(*command.split(), "--help").out)
