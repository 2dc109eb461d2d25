import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.program import TOYS

from profiler_kit import load_run
from profiler_kit.reports.text import duration, figure, scaled

QUICK = ["--device", "cpu", "--steps", "3", "--warmup", "1", "--rounds", "1", "--no-mlflow"]


def test_help_imports_no_framework():
    heavy = "{'torch', 'mlflow', 'numpy', 'scipy', 'tensorboard', 'rich.console'}"
    code = f"import atexit, sys; atexit.register(lambda: print({heavy} & set(sys.modules)))\n"
    code += "from profiler_kit.cli.main import main; main()"
    out = subprocess.run([sys.executable, "-c", code, "run", "--help"], capture_output=True, text=True).stdout
    assert "--channels-last" in out and out.endswith("set()\n")


def test_one_config_shows_where_the_time_goes(cli):
    done = cli("run", "-m", f"{TOYS}:convnet", "--channels-last", "--verbose", *QUICK)
    assert done.code == 0
    (result,), lines = load_run().results, [" ".join(line.split()) for line in done.out.splitlines()]
    expected = [
        f"Step time {duration(result.step_ms.median)},",
        *(f"{phase} {duration(result.phase_ms[phase])} " for phase in ("forward", "backward", "update")),
        f"Throughput {figure(result.samples_per_s)} samples/s",
        f"Peak memory {scaled(result.peak_memory_bytes, 'B')} ",
        f"Compute {scaled(result.flops_per_s, 'FLOP/s')},",
        f"{result.analysis.operators[0].name} ",
    ]
    assert [start for start in expected if not any(line.startswith(start) for line in lines)] == []
    assert "profkit ui" in done.err
    assert cli("show", "--verbose").out == done.out


def test_json_has_the_promised_keys(cli):
    printed = json.loads(cli("run", "-m", f"{TOYS}:convnet", "--inference", "--format", "json", *QUICK).out)
    (result,) = printed["results"]
    assert printed["schema_version"] == 1 and printed["id"] and printed["created_utc"]
    assert {"host", "python", "torch", "cuda", "cudnn", "cpu", "cores", "profkit"} <= printed["environment"].keys()
    config = {"framework": "torch", "device": "cpu", "batch_size": 4, "precision": "fp32", "inference": True}
    assert config | {"memory_format": "channels_first", "compile": "off"} == {
        key: result["config"][key] for key in [*config, "memory_format", "compile"]
    }
    assert (result["status"], result["parameters"], result["skipped_updates"]) == ("ok", 330, 0)
    assert result["flops_per_step"] == 2 * 4 * (8 * 8 * 8 * 27 + 80)
    assert result["phase_ms"] == {
        "forward": pytest.approx(result["step_ms"]["median"]),
        "backward": None,
        "update": None,
    }
    assert [result[key] for key in ("message", "comparison", "numerics", "mlflow_run_id")] == [None] * 4
    assert min(result[key] for key in ("samples_per_s", "first_step_ms", "peak_memory_bytes")) > 0
    assert Path(result["trace"]).is_file() and isinstance(result["findings"], list)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["run"], "No model"),
        (["run", "-m", "resnet5O"], "Did you mean resnet50?"),
        (["run", "-m", "missing.py:build"], "no file missing.py"),
        (["run", "-m", "unet", "-b", "0"], "at least 1"),
        (["run", "-m", "unet", "--device", "cuda:99"], "cpu"),
        (["run", "-m", "unet", "--format", "jsno"], "Did you mean json?"),
        (["run", "-m", "unet", "--output", "no/such/x.csv"], "Cannot write"),
        (["run", "--config", "missing.toml"], "Cannot read missing.toml"),
        (["show"], "no runs"),
        (["ui"], "no runs"),
        (["compare", "one"], "two runs"),
    ],
)
def test_bad_input_exits_2_with_one_message(cli, arguments, said):
    done = cli(*arguments)
    assert (done.code, done.out, done.err.count("error:"), said in done.err) == (2, "", 1, True), done.err
    assert not Path("profkit-runs").exists()


@pytest.mark.parametrize(("faults", "code"), [("'none',memory", 0), ("memory", 1), ("'none',raise", 1)])
def test_rows_are_printed_whatever_the_exit_code(cli, faults, code):
    done = cli("run", "-m", f"{TOYS}:faulty", "--arg", f"fault={faults}", "--no-trace", "--format", "csv", *QUICK)
    assert (done.code, len(done.out.splitlines())) == (code, 2 + faults.count(","))


def test_the_users_traceback_is_shown(cli):
    out = cli("run", "-m", f"{TOYS}:faulty", "--arg", "fault=raise", *QUICK).out
    assert "in strike" in out and "ValueError: my own bug" in out


def test_list_show_and_compare(cli):
    for name, size in (("small", "2"), ("large", "8")):
        cli("run", "-m", f"{TOYS}:mlp", "-b", size, "--name", name, "--no-trace", *QUICK)
    assert {row["name"] for row in json.loads(cli("list", "--format", "json").out)} == {"small", "large"}
    assert (cli("show", "small", "-o", "out.md").out, Path("out.md").read_text()[:4]) == ("", "### ")
    compared = cli("compare", "small", "large", "--verbose")
    assert compared.code == 0 and "batch_size" in compared.out and "unpaired" in compared.out
    assert cli("compare", "small", "large", "--fail-slower", "5%").code == 1


def test_models_and_doctor(cli):
    assert "cropnet" in cli("models").out
    done = cli("doctor", "--format", "json")
    found = {check["name"]: check["status"] for check in json.loads(done.out)}
    assert (done.code, found["torch"], found["patches"], found["tracking"], "noise" in found) == (0, *3 * ["ok"], True)


@pytest.mark.parametrize("target", ["mine.json", "run.json", "table.xlsx"])
def test_output_never_replaces_what_profkit_reads_or_guesses_a_format(cli, target):
    for name in ("mine.json", target):
        Path(name).write_text("[]")
    done = cli("analyze", "mine.json", "--output", target)
    assert (done.code, target in done.err, "Cannot read" in done.err, Path(target).read_text()) == (
        2,
        True,
        False,
        "[]",
    )
