"""A trial reads over the network and writes nothing there, and does not go on without its guards."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import remote_store
from support.isolated import isolated
from support.program import PROFKIT, SCRIPTS, codes, profkit

import profiler_kit

pytestmark = pytest.mark.slow

STEPS = "\ndef step(): pass\nwhile True: step()"
PUT = "from urllib.request import *; urlopen(Request('{}/last.pt?signature=hunter2', b'new', method='PUT'))"


@pytest.fixture
def store():
    with remote_store.serving() as server:
        yield server


def trial(code, **options):
    Path("train.py").write_text(code + STEPS)
    options = {"step_fn": "step", "steps": 3, "mlflow": False, "trace": False} | options
    (result,) = profiler_kit.run(script="train.py", **options).results
    return result


def held_back(result):
    (message,) = (finding.message for finding in result.findings if finding.code == "uploads_held_back")
    return message


def test_every_client_sees_its_writes_succeed_and_only_reads_and_logins_reach_the_server(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.upper().startswith("AWS_") or name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)
    options = ["--no-mlflow", "--no-trace", "--step-fn", "step", "--steps", "3"]
    script = [SCRIPTS / "uploader.py", "plain", "s3", "gcs", "azure", "hub", "arrow"]
    command = [sys.executable, remote_store.__file__, PROFKIT, "run", *options, *script]
    done = isolated(*command, HOME=str(tmp_path), HF_HUB_OFFLINE="0")
    assert done.returncode == 0, done.stdout + done.stderr
    seen = set(json.loads(Path("requests.json").read_text()))
    assert {each for each in seen if not each.startswith(("GET ", "HEAD "))} == {
        "POST /login",
        "PUT /latest/api/token",
        "POST /api/validate-yaml",
        "POST /api/models/team/model/paths-info/main",
    }
    assert "uploads_held_back" in done.stdout and "/plain/last.pt" in held_back(profiler_kit.load_run().results[0])


@pytest.mark.parametrize(
    ("ending", "status"), [("", "ok"), ("os.abort()", "crashed"), ("import time; time.sleep(600)", "timeout")]
)
def test_a_childs_upload_is_named_without_its_query_however_the_trial_ends(store, ending, status):
    code = f"import os, subprocess, sys\nsubprocess.run([sys.executable, '-c', {PUT.format(store.url)!r}], check=True)"
    result = trial(f"{code}\n{ending}", timeout=4 if status == "timeout" else 60)
    assert (result.status, store.seen) == (status, [])
    assert f"PUT 127.0.0.1:{store.server_port}/last.pt" in held_back(result) and "hunter2" not in held_back(result)


def test_programs_may_download_and_may_not_upload(store):
    commands = [
        "cd $TMPDIR; git init -q; git -c user.name=a -c user.email=a@b commit -q --allow-empty -m x",
        f"git push {store.url}/origin.git HEAD",
        f"echo new | curl -sT - {store.url.replace('//', '//me:hunter2@')}/last.pt",
        f"curl -s {store.url}/last.pt | grep trained",
    ]
    result = trial(f"import os\nassert os.system({' && '.join(commands)!r}) == 0")
    assert (result.status, store.seen) == ("ok", ["GET /last.pt"])
    assert f"git push, curl {store.url}/last.pt" in held_back(result)


def test_allow_uploads_lets_them_through(store):
    result = trial(PUT.format(store.url), allow_uploads=True)
    assert (result.status, store.seen) == ("ok", ["PUT /last.pt"]) and "uploads_held_back" not in codes(result)


def test_a_watched_script_uploads(store):
    Path("train.py").write_text(PUT.format(store.url) + STEPS)
    done = profkit("watch", "--no-mlflow", "--step-fn", "step", "--steps", "3", "train.py", cwd=".")
    assert (done.returncode, store.seen) == (0, ["PUT /last.pt"]), done.stderr


CATCHING = "try:\n    import {}\nexcept BaseException:\n    pass\nprint('went on', flush=True)"


@pytest.mark.parametrize(
    ("library", "in_child"),
    [("mlflow", False), ("mlflow", True), ("wandb", False), ("httpx", False), ("hf_xet", False)],
)
def test_a_library_that_cannot_be_guarded_ends_the_trial_as_it_is_imported(library, in_child):
    Path(f"{library}.py").write_text("__version__ = '99.0'\ndef init(): pass")
    code = CATCHING.format(library)
    if in_child:
        code = f"import subprocess, sys\nsubprocess.run([sys.executable, '-c', {code!r}])\nprint('went on')"
    result = trial(code)
    assert result.status == "error" and f"cannot keep {library} 99.0 from" in result.message
    assert "went on" not in (result.traceback or "")


def test_a_child_python_that_cannot_load_the_guards_ends_the_trial():
    Path("broken").mkdir()
    Path("broken/wrapt.py").write_text("raise ImportError('too old')")
    result = trial("import os, sys\nos.system(f'PYTHONPATH=$PYTHONPATH:broken {sys.executable} -c 1')")
    assert result.status == "error" and "cannot install its guards" in result.message and "too old" in result.message


def test_the_guards_outlast_an_error_in_the_users_sitecustomize_and_reach_a_python_without_our_packages(store):
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("1 / 0")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    command = ["bare/bin/python", "-c", PUT.format(store.url)]
    result = trial(f"import subprocess\nsubprocess.run({command}, check=True)", env={"PYTHONPATH": "site"})
    assert (result.status, store.seen) == ("ok", []) and "/last.pt" in held_back(result)
