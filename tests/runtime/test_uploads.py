"""What counts as an upload, and when a guard counts as installed."""

import ast
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import ROOT

from profiler_kit.runtime.sandbox.uploads.commands import write_of
from profiler_kit.runtime.sandbox.uploads.http_request import HttpRequest

HUB = {"User-Agent": "unknown/None; hf_hub/1.0"}
FORM = {"Content-Type": "multipart/form-data; boundary=x"}


@pytest.mark.parametrize(
    ("line", "headers", "writes"),
    [
        ("MKCOL /runs", {}, True),
        ("PUT /latest/api/token", {}, False),
        ("PUT /bucket/latest/api/token", {}, True),
        ("POST /oauth2/token", {}, False),
        ("POST /bucket/data.csv?select&select-type=2", {"Authorization": "AWS4"}, False),
        ("POST http://store/bucket/last.pt?uploads", {}, True),
        ("POST /", FORM | {"Host": "bucket.s3.eu-west-1.amazonaws.com"}, True),
        ("POST /", FORM | {"Host": "example.com"}, False),
        ("POST /bucket/last.pt", {"x-goog-resumable": "start"}, True),
        ("POST /?restype=service&comp=userdelegationkey", {"x-ms-version": "1"}, False),
        ("POST /api/datasets/team/data/commit/main", {"Host": "huggingface.co"}, True),
        ("POST /api/datasets/team/data/paths-info/main", HUB, False),
        ("POST /v1/chat/completions", HUB, False),
        ("POST /api/models/search", {"Host": "example.com"}, False),
    ],
)
def test_which_requests_write(line, headers, writes):
    assert HttpRequest.of(*line.split(), headers).writes is writes


@pytest.mark.parametrize(
    ("command", "writes"),
    [
        ("aws s3 cp last.pt s3://b/ --acl private", True),
        ("aws --profile a s3 sync --delete out s3://b/", True),
        ("aws s3 cp - s3://b/k", True),
        ("aws s3 cp s3://a/k s3://b/k", True),
        ("aws s3 mv s3://b/k .", True),
        ("aws s3api put-object --bucket b", True),
        ("gcloud storage rm gs://b/k", True),
        ("gsutil -m cp -I gs://b/", True),
        ("curl -sSXPUT http://h/", True),
        ("curl --request DELETE http://h/", True),
        ("git -C out -c a=b push", True),
        ("git lfs push origin", True),
        ("aws s3 cp --region eu s3://b/k .", False),
        ("aws s3 sync s3://b/ --quiet data", False),
        ("aws s3 ls s3://b/", False),
        ("aws s3api get-object --bucket b", False),
        ("gsutil -m cp -r gs://b/a gs://b/b data", False),
        ("curl -LoTrain.zip http://h/", False),
        ("curl -X POST http://h/login", False),
        ("curl -X PUT http://h/latest/api/token", False),
        ("git stash push", False),
    ],
)
def test_which_commands_write(command, writes):
    program, *arguments = shlex.split(command)
    assert bool(write_of(program, arguments)) is writes


def test_an_old_python_can_read_the_file_that_would_stop_it():
    ast.parse((ROOT / "profiler_kit/runtime/startup/sitecustomize.py").read_text(), feature_version=(3, 6))


def refusal(code):
    start = "from profiler_kit.runtime.sandbox.remote_guards import protect\n"
    code = start + code.replace("PROTECT", "protect(print, '.', 'sqlite:///trial.db', None)")
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.slow
def test_mlflow_is_refused_if_its_client_goes_round_the_patched_names():
    moved = "from mlflow.tracking._model_registry import utils; utils._get_store = lambda *_: mock.MagicMock()"
    assert "does not use the store" in refusal(f"from unittest import mock\n{moved}\nPROTECT")


def test_a_folder_of_logs_is_not_taken_for_the_library():
    Path("logs/wandb").mkdir(parents=True)
    assert refusal("PROTECT\nimport sys; sys.path = ['logs']; import wandb") == ""


def test_a_scripts_own_arguments_do_not_switch_a_tracker_on():
    Path("neptune.py").write_text(
        "class Run:\n    def __init__(self, mode=None): print(mode)\nProject = Model = ModelVersion = Run"
    )
    used = "import neptune; neptune.Run(mode='async'); neptune.Run(mode='read-only')"
    said = refusal(f"PROTECT\n{used}\nfrom profiler_kit.runtime.sandbox import trackers; print(*trackers.remarks())")
    assert said.startswith("debug\nread-only\nA trial does not pay for logging to Neptune,")
    Path("neptune.py").write_text("class Run:\n    def __init__(self): pass\nProject = Model = ModelVersion = Run")
    assert "has no parameter mode" in refusal("PROTECT\nimport neptune")
