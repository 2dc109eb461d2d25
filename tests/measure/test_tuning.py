"""Real searches. The models sleep, so that what is faster does not depend on this machine."""

import itertools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
from mlflow import MlflowClient
from support.program import PROFKIT, TOYS, profkit, wait_for

import profiler_kit

HELD = {"device": "cpu", "threads": 1, "allocator": "default", "compile": "off", "precision": "fp32"}
QUICK = {"steps": 3, "warmup": 1, "trace": False, "mlflow": False, "time": 200}

SCRIPT = """
import os, sys, time
def step():
    time.sleep(float(sys.argv[1]) / 1000)
open("log.txt", "a").write("started")
for _ in range(10_000):
    step()
"""


@pytest.fixture
def tune(shared_launcher):
    return lambda model, **options: profiler_kit.tune(f"{TOYS}:{model}", **HELD | QUICK | options)


def outcomes(run):
    return {each.name: each.outcome for each in run.tuning.settings}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, slow):
    folder = tmp_path_factory.mktemp("tuned")
    held = [f"--{name}={value}" for name, value in (HELD | {"optimizer": "sgd", "steps": 3, "warmup": 1}).items()]
    lists = ["--arg", "forward_ms=40,10,120", "--arg", "backward_ms=40,10"]
    done = profkit("tune", "-m", f"{TOYS}:sleeper", *held, *lists, "--time", "3m", cwd=folder)
    assert done.returncode == 0, done.stderr
    return done, profiler_kit.load_run(runs_dir=folder / "profkit-runs")


def test_the_winner_is_proved_in_rounds_that_did_not_choose_it(tuned):
    _, run = tuned
    baseline, winner = run.results
    assert (baseline.config.args, winner.config.args) == (
        {"forward_ms": 40, "backward_ms": 40},
        {"forward_ms": 10, "backward_ms": 10},
    )
    assert winner.comparison.verdict == "faster" and winner.trace and len(baseline.trials) == winner.comparison.rounds
    assert min(trial.sitting for trial in winner.trials) > max(number for x in run.search for number in x.rounds)
    (kept,) = (each for each in run.search if each.outcome == "kept")
    assert (kept.config, kept.speedup) == (winner.config, winner.comparison.speedup)
    assert {each.outcome for each in run.search if each.config.args["forward_ms"] == 120} == {"slower"}


def test_the_answer_fits_one_screen_and_the_progress_names_the_leader(tuned):
    done, run = tuned
    lines = done.stdout.splitlines()
    assert len(lines) <= 30 and max(map(len, lines)) <= 80
    for said in (
        f"{run.results[1].comparison.speedup:.2f}x faster",
        "Each is worth",
        "not checked for",
        "Peak memory",
        "forward_ms = 10",
    ):
        assert said in done.stdout
    leaders = [line.partition(" left. Leading: ")[2] for line in done.stderr.splitlines() if "Leading: " in line]
    assert leaders and all(one != next_one for one, next_one in itertools.pairwise(leaders))


def test_the_report_and_mlflow_show_the_search(tuned, page):
    _, run = tuned
    page.goto(Path(run.folder, "report.html").as_uri())
    assert "x faster" in page.inner_text("h1") and page.get_by_role("cell", name="forward_ms=120").first.is_visible()
    file = MlflowClient(run.mlflow.uri).download_artifacts(run.mlflow.parent_run_id, "search.json", os.getcwd())
    assert [row[1] for row in json.loads(Path(file).read_text())["data"]] == [each.outcome for each in run.search]


def test_nothing_faster_is_an_answer(tune, cli):
    run = tune("sleeper", optimizer="sgd", arg={"forward_ms": [10, 60]}, set={"cudnn.benchmark": [False, True]})
    assert [result.status for result in run.results] == ["ok"]
    assert outcomes(run) == {"arg.forward_ms": "slower", "set.cudnn.benchmark": "unsupported"}
    done = cli("show")
    assert done.code == 0 and "Nothing was shown to be faster." in done.out and "NVIDIA GPUs only" in done.out


def test_a_faster_config_that_computes_something_else_is_never_named(tune):
    run = tune("wrong_in_channels_last", optimizer="sgd")
    assert (len(run.results), outcomes(run)) == (1, {"memory_format": "numerics_differ"})
    assert run.search[0].speedup > 1.5


def test_a_config_that_hangs_is_given_up_and_a_short_budget_is_said(tune):
    run = tune("sleeper", optimizer="sgd", arg={"forward_ms": [10, 600_000]}, time=0.5)
    assert [(each.outcome, "given up" in each.message) for each in run.search] == [("out_of_time", True)]
    assert f"--time was raised to {run.tuning.time_s:g} s" in run.tuning.why_raised and run.results[0].status == "ok"


def test_a_baseline_that_fails_ends_the_search(tune):
    run = tune("faulty", arg={"fault": "raise"})
    assert ([result.status for result in run.results], run.search) == (["error"], [])


def test_a_script_is_tuned_and_ctrl_c_keeps_the_best_so_far(slow, tmp_path):
    Path("train.py").write_text(SCRIPT)
    options = ["--no-mlflow", "--no-trace", "--steps", "3", "--step-fn", "step", "--allocator", "default"]
    command = [PROFKIT, "tune", *options, "--arg", "ms=60,10,200", "--arg", "idle=1,2", "train.py", "{ms}", "{idle}"]
    with (
        Path("err").open("w") as err,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=err, text=True) as process,
    ):
        wait_for(lambda: "x with ms=10" in Path("err").read_text())
        process.send_signal(signal.SIGINT)
        out = process.communicate()[0]
    assert process.returncode == 130 and "not confirmed" in out and "python train.py 10 1\n" in out
    cut = profiler_kit.load_run()
    assert f"profkit tune --resume {cut.id}" in Path("err").read_text()

    done = profkit("tune", "--resume", cut.id, "--format", "json", cwd=tmp_path)
    whole = json.loads(done.stdout)
    assert (done.returncode, whole["interrupted"], whole["results"][1]["config"]["args"]["ms"]) == (0, False, 10)
    assert [each["changes"] for each in whole["search"][: len(cut.search)]] == [each.changes for each in cut.search]
    assert whole["tuning"]["spent_s"] > cut.tuning.spent_s and not Path("log.txt").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["-m", "unet,gpt"], "takes one --model"),
        (["-m", "unet", "--time", "2 fortnights"], "as in 90s or 2m"),
        (["-m", "unet", "-b", "max"], "no --batch-size max"),
        (["-m", "unet", "--exact", "--precision", "fp32,bf16"], "--exact keeps the precision"),
        (["-m", "unet", "--env", "HF_TOKEN=abcd,efgh"], "looks like a secret"),
        ([], "No model was given"),
    ],
)
def test_a_mistake_is_named_before_anything_is_stored(cli, arguments, said):
    done = cli("tune", "--no-mlflow", *arguments)
    assert (done.code, said in done.err, os.listdir()) == (2, True, []), done.err
