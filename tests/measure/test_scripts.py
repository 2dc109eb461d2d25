"""A script as a trial. Each start of one costs seconds, so the logic has tests of its own that need none."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from support.hooked import in_new_process
from support.program import MARK, PROFKIT, SCRIPTS, codes, marked_processes, profkit, wait_for

import profiler_kit

PLAIN = str(SCRIPTS / "plain.py")

# No framework: it starts at once, and a step takes as many milliseconds as it is told.
SLEEPER = """
import sys, time
def step(ms):
    time.sleep(ms / 1000)
for _ in range(int(sys.argv[2])):
    step(MS)
"""

CONVNET = """
import os, sys, torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.drop = nn.Conv2d(3, 8, 3), nn.Dropout(0.5)
    def forward(self, x):
        y = self.drop(self.conv(x))
        if torch.backends.cudnn.benchmark:  # As if each run found other kernels.
            y = y * (1 + os.urandom(1)[0] / 256)
        wrong = "wrong" in sys.argv and y.stride(1) == 1
        return (y + 1 if wrong else y).square().mean()
torch.backends.cudnn.benchmark = "sound" in sys.argv
if "unseeded" in sys.argv:
    torch.manual_seed(int.from_bytes(os.urandom(4)))
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.01)
while True:
    with torch.autocast("cpu", enabled="own" in sys.argv):
        net(torch.randn(4, 3, 8, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def run(script, arguments=(), **options):
    return profiler_kit.run(script=script, arguments=arguments, **{"mlflow": False, "trace": False} | options)


def sleeper(ms="float(sys.argv[1])"):
    Path("train.py").write_text(SLEEPER.replace("MS", ms))
    return "train.py"


def test_the_scripts_own_option_is_compared_in_rounds_and_it_is_stopped():
    arguments = ["--arg", "ms=20,5", "--step-fn", "step", "--time", "0.5", "--format", "json"]
    done = profkit("run", "--no-mlflow", *arguments, sleeper(), "{ms}", "1000000", "{other}", cwd=".", **{MARK: "arg"})
    assert (done.returncode, marked_processes("arg")) == (0, []), done.stderr
    found = json.loads(done.stdout)
    slow, fast = found["results"]
    assert (slow["config"]["args"], fast["label"]) == ({"ms": 20, "argv": "{ms} 1000000 {other}"}, "train.py ms=5")
    assert slow["step_ms"]["mean"] >= 20 and fast["step_ms"]["mean"] >= 5
    assert (fast["comparison"]["verdict"], found["best"][0]["best"]) == ("faster", 1)


def test_configs_of_unlike_speed_time_the_same_steps_and_a_rare_long_one_is_pointed_out():
    script = sleeper("float(sys.argv[1]) + 300 * (_ == 9)")
    fast, slow = run(script, ["{ms}", 1000], arg={"ms": [40, 80]}, step_fn="step", time=1.2, rounds=3).results
    steps = [[sum(block.steps for block in trial.blocks) for trial in result.trials] for result in (fast, slow)]
    assert steps[0] == steps[1] and not slow.trials[0].took_turns
    assert any(each.code == "long_steps" and "Step 10 " in each.message for each in slow.findings)


@pytest.mark.parametrize(("total", "trials"), [(4, 10), (6, 4), (12, 2), (100, 1)])
def test_a_script_that_ends_early_is_started_again(total, trials):
    (result,) = run(sleeper(), [1, total], step_fn="step", steps=10).results
    assert (result.status, len(result.trials)) == ("ok", trials) and result.timed_steps >= 10


@pytest.mark.parametrize(
    ("code", "status", "said", "output"),
    [
        ("print('loading'); 1 / 0", "error", "raised ZeroDivisionError", "loading"),
        (
            "print('loading'); raise OSError('\\n\\nRank 0:\\nport in use\\n')",
            "error",
            "OSError: port in use",
            "loading",
        ),
        ("input('Which run? ')", "error", "asks for input", "Which run?"),
        ("import sys; sys.exit('no data')", "crashed", "exited with code 1", "no data"),
        ("import os; print('bye'); os.abort()", "crashed", "SIGABRT", "bye"),
        ("print('1%\\r100%')", "error", "no function named step", "100%"),
        ("def step(): pass\nstep(); step(); print('done')", "error", "needs at least 4", "done"),
        ("import time; print('waiting'); time.sleep(600)", "timeout", "No progress", "waiting"),
        ("import sys; raise KeyError(sys.argv[1:])", "error", "'--api-key', '***'", "***"),
    ],
)
def test_a_script_that_gives_no_steps_is_a_row_with_its_last_output(code, status, said, output):
    Path("train.py").write_text(code)
    found = run("train.py", ["--api-key", "hunter2"], step_fn="step", timeout=5 if status == "timeout" else 60)
    (result,) = found.results
    assert result.status == status and said in result.message
    assert output in result.traceback and "1%" not in result.traceback and "profiler_kit" not in result.traceback
    assert not any(b"hunter2" in path.read_bytes() for path in Path(found.folder).rglob("*") if path.is_file())


def test_the_gate_runs_the_other_commits_script_and_its_modules():
    def commit(ms):
        Path("pace.py").write_text(f"MS = {ms}")
        for arguments in (["add", "."], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-qm", "x"]):
            subprocess.run(["git", *arguments], check=True)

    subprocess.run(["git", "init", "-q"], check=True)
    sleeper("__import__('pace').MS")
    commit(4)
    commit(20)
    options = ["--no-mlflow", "--against", "HEAD~", "--fail-slower", "5%", "--step-fn", "step", "--steps", "6"]
    for script in (["train.py"], ["--module", "train"]):
        done = profkit("run", *options, *script, "0", "1000", cwd=".")
        assert done.returncode == 3 and "Regression" in done.stdout, done.stderr


def test_an_interrupted_comparison_resumes_unless_its_code_or_its_machine_has_changed():
    Path("pace.py").write_text("FACTOR = 1")
    ms = "__import__('pace').FACTOR * float(sys.argv[1])"
    command = [PROFKIT, "run", "--no-mlflow", "--arg", "ms=5,20", "--step-fn", "step", "--steps", "12"]
    with subprocess.Popen([*command, sleeper(ms), "{ms}", "1000"], env=os.environ | {MARK: "resume"}) as process:
        wait_for(lambda: any(b'"blocks"' in path.read_bytes() for path in Path().glob("profkit-runs/*/run.json")))
        process.kill()
    wait_for(lambda: not marked_processes("resume"))
    sleeper("2 * float(sys.argv[1])")
    with pytest.raises(profiler_kit.ProfkitError, match="has changed"):
        profiler_kit.resume("latest")
    sleeper(ms)
    Path("pace.py").write_text("FACTOR = 20")
    with pytest.raises(profiler_kit.ProfkitError, match="The module pace has changed"):
        profiler_kit.resume("latest")
    Path("pace.py").write_text("FACTOR = 1")
    stored = next(Path().glob("profkit-runs/*/run.json"))
    whole = stored.read_text()
    for key, said in (("python", "began with python 2"), ("device_name", "began on a 2")):
        stored.write_text(whole.replace(f'"{key}":"', f'"{key}":"2'))
        with pytest.raises(profiler_kit.ProfkitError, match=said):
            profiler_kit.resume("latest")
    stored.write_text(whole)
    resumed = profiler_kit.resume("latest")
    assert (resumed.interrupted, resumed.results[1].comparison.verdict) == (False, "slower")


def test_the_first_step_is_checked_against_the_script_as_written():
    Path("train.py").write_text(CONVNET)
    layouts = ["as-is", "channels_last"]
    baseline, variant = run("train.py", ["wrong"], memory_format=layouts, steps=3, rounds=1).results
    assert (baseline.numerics, variant.numerics.ok, variant.config.batch_size) == (None, False, 4)
    assert "off by" in variant.numerics.message


def checked_in_channels_last(command):
    from same_training import forked

    return forked.check(command, memory_format="channels_last")


@pytest.mark.parametrize(("argument", "ok", "said"), [("sound", True, ""), ("unseeded", None, "not repeatable")])
def test_cudnns_search_is_no_difference_and_a_random_seed_cannot_be_judged(argument, ok, said):
    Path("train.py").write_text(CONVNET)
    found = in_new_process(checked_in_channels_last, [os.path.abspath("train.py"), argument])
    assert (found.ok, said in found.message) == (ok, True), found


def test_a_setting_that_the_script_already_uses_gets_no_speed_up_and_no_further_round():
    Path("train.py").write_text(CONVNET)
    done = profkit("run", "--precision", "as-is,bf16", "--steps", "3", "train.py", "own", cwd=".")
    found = profiler_kit.load_run()
    result = found.results[1]
    assert (result.comparison, len(result.trials), found.best) == (None, 1, [])
    assert "setting_had_no_effect" in codes(result)
    assert "no effect" in done.stdout and result.mlflow_run_id and result.analysis.steps == 3
    assert max(map(len, done.stdout.splitlines())) <= 80


def test_a_loader_that_only_just_sets_the_pace_does_not_look_free():
    Path("train.py").write_text("""
import time, torch
def collate(rows):
    time.sleep(0.03)
    return torch.stack(rows)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.ones(9999, 1), collate_fn=collate, prefetch_factor=8, num_workers=2)
for index, x in enumerate(loader):
    time.sleep(0.025 if index else 1)  # The queue fills during the first step.
    model(x).sum().backward()
    optimizer.step()
""")
    found = run("train.py", workers=[0, 1], steps=10, rounds=1, numerics=False)
    without, with_one = found.results
    assert without.step_ms.mean >= 55 and with_one.step_ms.mean >= 28.5
    assert not with_one.trials[0].took_turns and "prefetch_factor=8, num_workers=1)" in "\n".join(with_one.recipe)


def test_ranks_get_torchruns_environment_and_are_merged():
    (result,) = run(PLAIN, ["--epochs", 100, "--slow-rank", 1], ranks=2, steps=10, trace=True).results
    assert (result.status, result.samples_per_step, "straggler" in codes(result)) == ("ok", 8, True)
    assert all(Path(rank.trace).exists() for rank in result.ranks)


@pytest.mark.parametrize(
    ("trainer", "line"),
    [("lightning", 'enable_checkpointing=False, precision="bf16-mixed"'), ("transformers", "bf16=True,")],
)
def test_a_trainer_is_told_its_own_option(trainer, line):
    (result,) = run(SCRIPTS / "trainers.py", [trainer], precision="bf16", steps=3).results
    assert (result.applied["dtypes"], result.applied["accumulation"]) == ({"bfloat16": 2}, 2)
    assert len(result.recipe) == 2 and result.recipe[1].endswith(line) and "trainers.py:" in result.recipe[0]
    assert os.listdir() == ["profkit-runs"]


def test_keras_takes_the_axes_that_need_no_patching():
    env = {"KERAS_BACKEND": "tensorflow"}
    (result,) = run(SCRIPTS / "fit.py", env=env, threads=1, precision="bf16", steps=3, trace=True).results
    assert (result.config.framework, result.applied["no_effect"], result.analysis.steps) == (
        "tensorflow",
        ["precision"],
        3,
    )


def test_a_paddle_loop_is_followed():
    Path("train.py").write_text("""
import time, numpy, paddle
model = paddle.nn.Linear(4, 1)
optimizer = paddle.optimizer.Adam(parameters=model.parameters())
for (x,) in paddle.io.DataLoader(paddle.io.TensorDataset([paddle.ones([400, 4])]), batch_size=8):
    loss = model(x).mean()
    loss.backward()
    time.sleep(0.005)
    optimizer.step()
    optimizer.clear_grad()
""")
    (result,) = run("train.py", steps=5).results
    assert (result.config.framework, result.samples_per_step) == ("paddle", 8)
    assert all(result.phase_ms.values()) and result.phase_ms["other"] >= 5


def test_watch_names_the_function_in_other_and_counts_it_as_data_when_told():
    Path("train.py").write_text("""
import time, torch
def main():
    def get_batch():
        time.sleep(0.02)
        return torch.ones(8, 4)
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(40):
        model(get_batch()).sum().backward()
        optimizer.step()
    open("trained", "w").write(str(model(get_batch()).dtype))
    torch.ones(100_000_000)
main()
""")
    (plain,) = profiler_kit.watch("train.py", mlflow=False, trace=False).results
    assert next(iter(plain.phase_parts_ms["other"])) == "get_batch (train.py:5)"
    assert plain.run_memory_bytes > plain.peak_memory_bytes + 350e6
    (told,) = profiler_kit.watch("train.py", mlflow=False, trace=False, data_fn="get_batch", precision="bf16").results
    assert told.phase_ms["data"] >= 20 and (told.config.precision, told.samples_per_step) == ("bf16", 8)
    assert Path("trained").read_text() == "torch.float32" and told.numerics.ok


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run", "trian.py"], "Did you mean train.py?"),
        (["run", "pyhton", "train.py"], "no script or command pyhton"),
        (["tune", "train.ipynb"], "profiler_kit.Profiler()"),
        (["run", "--python", "/bin/sh", "sh", "train.py"], "chooses its own Python"),
        (["run", "--arg", "bs=1,2", "train.py", "--batch-size", "8"], "No argument of the script uses --arg bs"),
        (["run", "--arg", "bs=1,2", "train.py", "{b}"], "Did you mean b?"),
        (["run", "-b", "8", "train.py"], "--batch-size {bs}"),
        (["run", "-m", "unet", "train.py"], "not both"),
        (["run", "-m", "unet", "--precision", "fp32,", "bf16"], "commas and no spaces"),
        (["run", "--precision", "bf16-true", "train.py"], "cannot be applied to a script"),
        (["run", "--optimizer", "adam", "train.py"], "Choose from as-is, fused"),
        (["run", "-m", "unet", "--step-fn", "step"], "is for a script"),
        (["run", "--data-fn", "get batch", "train.py"], "takes a function's name"),
        (["run", "--module", "train.py"], "leave out --module"),
        (["watch", "--precision", "fp32,bf16", "train.py"], "use `profkit run`"),
    ],
)
def test_a_mistake_shows_before_the_script_starts(cli, arguments, said):
    Path("train.py").write_text("open('ran', 'w')")
    done = cli(arguments[0], "--no-mlflow", *arguments[1:])
    assert (done.code, said in done.err, os.listdir()) == (2, True, ["train.py"]), done.err


def test_values_reach_the_script_as_they_were_typed():
    Path("train.py").write_text("import sys; sys.exit(repr(sys.argv[1:]))")
    values = ["a=True", "b=true", "c=010", "d=1e-3", "e=", "f='x, y'"]
    (result,) = run("train.py", "{a} {b} {c} --lr={d} {e} {f} {g} ''", arg=values).results
    assert result.traceback == repr(["True", "true", "010", "--lr=1e-3", "x, y", "{g}", ""])
