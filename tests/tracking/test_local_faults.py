"""Faults of the folder and the machine."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest
from support.program import PROFKIT, TOYS, codes, still_running, wait_for

import profiler_kit
from profiler_kit import ProfkitError, load_run, resume
from profiler_kit.measure.schedule import neighbours
from profiler_kit.storage import store

RUN = ("run", "-m", f"{TOYS}:mlp", "--device", "cpu", "--steps", "3", "--no-trace")


def query(sql, database="mlflow.db"):
    with closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(sql).fetchall()


def test_eight_first_runs_at_once_in_an_awkward_folder(monkeypatch):
    Path("mes données 100%").mkdir()
    monkeypatch.chdir("mes données 100%")
    Path("train.py").write_text("def step(): pass\nwhile True: step()")  # It starts no framework.
    command = [PROFKIT, "run", "--steps", "3", "--step-fn", "step", "--no-trace", "train.py"]
    runs = [subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) for _ in range(8)]
    said = [each.communicate()[1].decode() for each in runs]
    assert [each.returncode for each in runs] == [0] * 8, said
    assert query("select status, count(*) from runs group by status") == [("FINISHED", 8)]
    assert len(list(Path("mlruns").rglob("run.json"))) == 8


def test_two_measuring_runs_notice_each_other(cli):
    with neighbours.announced() as ours:
        done = cli(*RUN, "--no-mlflow")
        assert ours.seen()  # Though it has come and gone.
    assert "Another profkit run" in done.err and "concurrent_run" in codes(load_run().results[0])


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_opens_syncs_and_resumes(ending, cli, tracked):
    shutil.copy(tracked.folder / "mlflow.db", "mlflow.db")
    shutil.copy(TOYS, "toys.py")
    options = ["-m", "toys.py:sleeper", "--arg", "forward_ms=40,80", "--experiment", "resumed"]
    options += ["--steps", "3", "--warmup", "1"]
    parent = subprocess.Popen([PROFKIT, "run", *options, "--device", "cpu"], stdout=subprocess.DEVNULL)

    def past_two_rounds():
        with suppress(ProfkitError):
            return len(load_run().results[1].trials) >= 2

    wait_for(past_two_rounds)
    children = psutil.Process(parent.pid).children(recursive=True)
    parent.send_signal(ending)
    assert parent.wait() == (-ending if ending == signal.SIGKILL else 130)
    wait_for(lambda: not still_running(children))
    cut = load_run()
    assert cut.interrupted and cut.results[0].step_ms

    states = "select status from runs where lifecycle_stage = 'active' and name like '%sleeper%'"
    assert (cli("sync").code, query(states)) == (0, [("KILLED",)] * 3)

    Path("toys.py").write_text(Path(TOYS).read_text() + "\n# changed")
    with pytest.raises(ProfkitError, match="has changed"):
        resume(cut.id)
    shutil.copy(TOYS, "toys.py")
    done = cli("run", "--resume", cut.id)
    assert (done.code, query(states)) == (0, [("FINISHED",)] * 3), done.err
    whole = load_run()
    assert (whole.interrupted, whole.results[1].comparison.verdict, whole.results[1].comparison.rounds) == (
        False,
        "slower",
        5,
    )
    assert whole.results[0].trials[0] == cut.results[0].trials[0]


def test_a_run_that_is_still_measuring_is_left_alone(pending, cli):
    with store.claimed(Path(pending.folder)):
        assert json.loads(cli("sync", "--format", "json").out)[0]["status"] == "running"
        assert cli("run", "--resume", pending.id).code == 2


def test_no_mlflow_runs_are_synced_only_when_named(cli):
    cli(*RUN, "--no-mlflow")
    assert (cli("sync", "--format", "json").out.strip(), Path("mlflow.db").exists()) == ("[]", False)
    assert (cli("sync", load_run().id).code, query("select count(*) from runs")) == (0, [(1,)])


def test_a_database_of_another_version_is_left_as_it_is(cli, tracked):
    shutil.copy(tracked.folder / "mlflow.db", "mlflow.db")
    query("update alembic_version set version_num = '97727af70f4d'")
    query("drop table datasets")
    before = Path("mlflow.db").read_bytes()
    done = cli(*RUN)
    assert (done.code, "mlflow db upgrade" in done.err, Path("mlflow.db").read_bytes()) == (4, True, before)
    with profiler_kit.ui() as viewers:
        assert not [name for name in viewers.links if "MLflow" in name]
    assert Path("mlflow.db").read_bytes() == before


def test_an_old_file_store_is_left_as_it_is(cli):
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("name: Default")
    done = cli(*RUN)
    assert (done.code, "old MLflow file store" in done.err) == (0, True)
    assert sorted(map(str, Path("mlruns").rglob("*"))) == ["mlruns/0", "mlruns/0/meta.yaml"]


def on_a_small_disk(options, script):
    """In a mount namespace of its own."""
    Path("disk").mkdir()
    unshare = ["unshare", "--mount", *["--map-root-user"] * (os.geteuid() != 0), "sh", "-c"]
    mount = f"mount -t tmpfs -o {options} tmpfs disk"
    if not shutil.which("unshare") or subprocess.run([*unshare, mount], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    return subprocess.run(
        [*unshare, f"{mount} && cd disk && {script}", "sh", PROFKIT, *RUN], capture_output=True, text=True
    )


def test_a_full_disk_still_prints_the_results():
    done = on_a_small_disk("size=64k", '{ cat /dev/zero > ballast; "$@"; }')
    assert (done.returncode, "Step time" in done.stdout, "Traceback" in done.stderr) == (4, True, False), done.stderr
    assert "could not be saved" in done.stderr and "Saved" not in done.stderr


def test_a_read_only_folder_is_refused_before_measuring():
    done = on_a_small_disk("ro", '"$@"')
    assert (done.returncode, "--runs-dir" in done.stderr, "timing" in done.stderr) == (2, True, False), done.stderr


def test_a_damaged_run_among_good_ones_is_named(pending, cli):
    assert pending.id in cli("list").out
    damaged = Path(shutil.copytree(pending.folder, "profkit-runs/20990101-000000-dead"), "run.json")
    damaged.write_bytes(damaged.read_bytes()[:500])
    for command in (["list"], ["show"], ["history"]):
        done = cli(*command)
        assert (done.code, "dead/run.json is damaged" in done.err) == (0, True), done.err
    done = cli("sync", "--tracking-uri", "sqlite:///mlflow.db", "--format", "json")
    assert (done.code, [each["status"] for each in json.loads(done.out)]) == (4, ["uploaded", "failed"])
