import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.program import MARK, PROFKIT, SCRIPTS, codes, marked_processes, profkit, wait_for

import profiler_kit

PLAIN = str(SCRIPTS / "plain.py")
STATE = {"allocator": "default", "flush_denormal": False}


def watch(*arguments, **env):
    return profkit("watch", "--no-mlflow", *arguments, cwd=".", **env)


def test_the_script_runs_as_it_does_alone_and_a_crash_keeps_the_figures():
    arguments = [PLAIN, "--then", "raise", "--steps", "2", "--hub-token", "hunter2"]
    alone = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    done = watch("-o", "report.json", *arguments)
    assert (done.returncode, done.stdout) == (alone.returncode, alone.stdout)
    assert "backward through the graph" in alone.stderr and done.stderr.startswith(alone.stderr)

    (result,) = json.loads(Path("report.json").read_text())["results"]
    assert (result["status"], result["timed_steps"], result["analysis"]["steps"]) == ("crashed", 19, 3)
    assert result["phase_ms"]["data"] >= 5
    assert sum(result["phase_ms"].values()) == pytest.approx(result["step_ms"]["mean"])
    assert not any(b"hunter2" in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_steps_ends_the_script_and_the_run_goes_where_others_do():
    done = profkit("watch", "--steps", "4", PLAIN, "--epochs", "1000000", cwd=".")
    assert done.returncode == 0 and "__main__" in done.stdout, done.stderr  # Its `finally` ran.
    assert "mean of 4 steps" in done.stderr and "input_bound" in done.stderr
    assert max(map(len, done.stderr.splitlines())) <= 80
    run = profiler_kit.load_run()
    assert run.results[0].mlflow_run_id and run.results[0].trace and Path(run.folder, "report.html").exists()
    assert profiler_kit.compare(run, run).results[1].comparison.note.startswith("No verdict: a watched loop")


def test_from_python_a_failing_script_is_a_run_and_one_without_steps_is_an_error(capfd):
    with ThreadPoolExecutor(1) as thread:  # Where no signal handler can be set.
        run = thread.submit(
            profiler_kit.watch, Path(PLAIN), "--epochs 2 --then die", mlflow=False, trace=False
        ).result()
    (result,) = run.results
    assert (run.script.exit_code, result.status, result.environment) == (7, "crashed", STATE)
    assert run == profiler_kit.load_run() and "['--epochs', '2', '--then', 'die']" in capfd.readouterr().out
    Path("idle.py").touch()
    with pytest.raises(profiler_kit.ProfkitError, match="No training step was seen"):
        profiler_kit.watch("idle.py", mlflow=False)
    with pytest.raises(profiler_kit.ProfkitError, match="watch takes no --rounds"):
        profiler_kit.watch(PLAIN, rounds=5)
    with pytest.raises(profiler_kit.ProfkitError, match="path and a list"):
        profiler_kit.watch(PLAIN, {"--epochs": 1})


def test_a_script_that_hangs_is_ended():
    done = watch("--timeout", "3", "--no-trace", PLAIN, "--then", "hang", **{MARK: "hang"})
    (result,) = profiler_kit.load_run().results
    assert (done.returncode, result.status, marked_processes("hang")) == (1, "timeout", [])
    assert result.step_ms and "Cut short" in done.stderr


def test_ctrl_c_reaches_the_script_and_the_run_is_kept():
    command = [PROFKIT, "watch", "--no-mlflow", "--no-trace", PLAIN, "--epochs", "1000000"]
    with subprocess.Popen(command, env=os.environ | {MARK: "signal"}, start_new_session=True) as process:
        wait_for(lambda: list(Path().glob("profkit-runs/*/run.json")))
        os.killpg(process.pid, signal.SIGINT)
    wait_for(lambda: not marked_processes("signal"))
    run = profiler_kit.load_run()
    assert run.interrupted and run.results[0].step_ms and process.returncode == -signal.SIGINT


def test_without_a_step_it_says_why_and_leaves_nothing():
    Path("statistics.py").write_text("MINE = True")
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("print('theirs')")
    Path("train.py").write_text("import sys, statistics\nprint(statistics.MINE, input())\nsys.exit(int(sys.argv[1]))")
    for arguments, code in ((["train.py", "0"], 1), (["-m", "train", "5"], 5)):
        done = subprocess.run(
            [PROFKIT, "watch", *arguments],
            input="typed", env=os.environ | {"PYTHONPATH": "site"}, capture_output=True, text=True,
        )  # fmt: skip
        assert (done.returncode, done.stdout) == (code, "theirs\ntheirs\nTrue typed\n")
        # A script that fails has said why itself.
        assert "No training step was seen" in done.stderr
        assert ("imported neither torch nor Keras" in done.stderr) == (arguments[-1] == "0")
    assert not Path("profkit-runs").exists()


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["trian.py"], "Did you mean train.py?"),
        (["pyhton", "train.py"], "no script or command pyhton"),
        (["train.ipynb"], "profiler_kit.Profiler()"),
        (["SEED=1", "python", "train.py"], "Write `env`"),
        (["-o", "train.py", "--format", "json", "python3", "train.py"], "would overwrite"),
        (["--steps", "0", "train.py"], "--steps must be at least 1"),
        (["--runs-dir", "train.py", "train.py"], "Cannot create"),
        (["-o", "train.py", "--format", "json", "train.py"], "would overwrite"),
    ],
)
def test_a_mistake_shows_before_the_script_starts(cli, arguments, said):
    Path("train.py").write_text("open('ran', 'w')")
    done = cli("watch", *arguments)
    assert (done.code, said in done.err, Path("ran").exists()) == (2, True, False)


@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_a_trainer_that_accumulates_and_validates(trainer):
    done = watch("--trace-after", "1", str(SCRIPTS / "trainers.py"), trainer)
    assert done.returncode == 0, done.stderr
    run = profiler_kit.load_run()
    (result,) = run.results
    assert (result.config.batch_size, result.samples_per_step, result.analysis.steps) == (4, 8, 3)
    assert result.phase_ms["data"] >= 14 and all(result.phase_ms.values()) and "input_bound" in codes(result)
    assert result.trials[0].totals.evaluation_ms >= 12 * 50


def test_keras_fit_on_tensorflow():
    done = watch(str(SCRIPTS / "fit.py"), KERAS_BACKEND="tensorflow")
    assert done.returncode == 0, done.stderr
    run = profiler_kit.load_run()
    (result,) = run.results
    assert (result.config.framework, result.config.compile, result.samples_per_step) == ("tensorflow", "on", 4)
    assert result.phase_estimate and all(result.phase_ms.values()) and "input_bound" in codes(result)
    assert result.analysis.steps == 3 and result.wall_s.validation > 0


def test_the_keras_callback_on_torch():
    env = os.environ | {"KERAS_BACKEND": "torch"}
    done = subprocess.run([sys.executable, SCRIPTS / "fit.py", "itself"], env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "input_bound" in done.stdout, done.stderr
    (result,) = profiler_kit.load_run("fit").results
    assert (result.config.framework, result.phase_estimate, result.analysis.steps) == ("keras-torch", None, 3)
    assert result.phase_ms["data"] >= 30 and all(result.phase_ms.values())


def test_exporting_and_forking_work_while_we_count_and_trace():
    done = watch("--warmup", "3", "--trace-after", "2", "--timeout", "60", str(SCRIPTS / "exporting.py"))
    assert done.returncode == 0, done.stderr
    assert profiler_kit.load_run().results[0].analysis.steps == 3
