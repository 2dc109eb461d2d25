"""A watched script gets each signal as it would alone, and outlives profkit."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from support.program import MARK, PROFKIT, SCRIPTS, marked_processes, still_running, wait_for

import profiler_kit
from profiler_kit.measure.commands.watching.relay import GRACE_S

SCRIPT = str(SCRIPTS / "signalled.py")
COMMAND = [PROFKIT, "watch", "--no-mlflow", "--no-trace", "--step-fn", "step"]
CALL = "import sys, profiler_kit; profiler_kit.watch(sys.argv[1], sys.argv[2:], mlflow=False, step_fn='step')"
NAMES = ["SIGALRM", "SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGWINCH", "SIGXCPU"]


def progress():
    """The script's process, and the steps that it has taken."""
    pid, steps = map(int, wait_for(lambda: Path("progress").exists() and Path("progress").read_text()).split())
    return psutil.Process(pid), steps


def goes_on():
    _, steps = progress()
    return wait_for(lambda: progress()[1] > steps + 20, 10)


def received(count):
    """Those since the last call, after time enough for one too many to come."""
    Path("signals").touch()
    wait_for(lambda: len(Path("signals").read_text().split()) >= count, 20)
    time.sleep(2 * GRACE_S)
    names = sorted(Path("signals").read_text().split())
    Path("signals").unlink()
    return names


@contextmanager
def job(*command):
    """In a process group of its own, as a shell starts it."""
    with open("stderr", "w") as stderr, subprocess.Popen(command, process_group=0, stderr=stderr) as process:
        try:
            progress()
            yield process
            Path("stop").touch()
            process.wait(60)
        finally:
            Path("stop").touch()
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("command", [COMMAND, [sys.executable, "-c", CALL]], ids=["command", "python"])
def test_each_signal_arrives_once_however_it_is_sent(command):
    with job(*command, SCRIPT, *NAMES) as process:
        everyone = [started := psutil.Process(process.pid), *started.children(recursive=True)]
        for targets in ([-process.pid], [process.pid], [each.pid for each in everyone]):
            for name in NAMES:
                for target in targets:
                    os.kill(target, signal.Signals[name])
            assert received(len(NAMES)) == NAMES
    assert process.returncode == 0 and profiler_kit.load_run().results[0].status == "ok"
    assert not still_running(everyone)


def test_also_one_that_nohup_ignores_and_after_the_script_has_left_the_group():
    with job("nohup", *COMMAND, SCRIPT, "SIGHUP", "SIGTERM") as process:
        process.send_signal(signal.SIGHUP)
        Path("leave-group").touch()
        assert received(1) == ["SIGHUP"]
        os.killpg(process.pid, signal.SIGTERM)
        assert received(1) == ["SIGTERM"]


def test_ctrl_z_stops_the_job_and_the_pause_is_no_timeout():
    with job(*COMMAND, "--timeout", "1.5", SCRIPT, "SIGCONT") as process:
        for target, pause_s in ((-process.pid, 1.6), (process.pid, 0)):
            os.kill(target, signal.SIGTSTP)
            assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
            assert progress()[0].status() == psutil.STATUS_STOPPED
            time.sleep(pause_s)
            os.kill(target, signal.SIGCONT)
            assert received(1) == ["SIGCONT"] and goes_on()
    assert process.returncode == 0


@pytest.mark.parametrize(("name", "status"), [("SIGTERM", "interrupted"), ("SIGXCPU", "crashed")])
def test_a_signal_that_ends_the_script_ends_the_command_after_the_report(name, status):
    with job(*COMMAND, SCRIPT) as process:
        process.send_signal(signal.Signals[name])
        assert process.wait(60) == -signal.Signals[name]
    assert profiler_kit.load_run().results[0].status == status and "Step time" in Path("stderr").read_text()


def test_the_training_goes_on_when_profkit_is_killed():
    with job(*COMMAND, SCRIPT) as process:
        wait_for(lambda: list(Path().glob("profkit-runs/*/run.json")))
        children = psutil.Process(process.pid).children()
        process.kill()
        process.wait()
        time.sleep(1.2)  # By now the script has tried to send its steps.
        assert goes_on()
        Path("stop").touch()
        wait_for(lambda: not still_running(children), 20)
    assert Path("checkpoint").exists() and Path("stderr").read_text() == ""
    run = profiler_kit.load_run()
    assert run.interrupted and run.results[0].step_ms


@pytest.mark.slow
def test_a_trial_still_ends_with_profkit():
    command = [PROFKIT, "run", "--no-mlflow", "--step-fn", "step", "hang.py"]
    Path("hang.py").write_text("import time\ntime.sleep(120)")
    with subprocess.Popen(command, env=os.environ | {MARK: "trial"}, stderr=subprocess.DEVNULL) as process:
        wait_for(lambda: any("hang.py" in each.cmdline()[1:2] for each in marked_processes("trial")))
        process.kill()
    wait_for(lambda: not marked_processes("trial"), 30)
