"""A setting that has a row and a field, and no module yet."""

import json
import shutil
from pathlib import Path

import pytest
from support.program import ROOT, SCRIPTS, profkit


@pytest.mark.slow
def test_a_script_is_refused_a_setting_that_nothing_applies():
    shutil.copytree(ROOT / "profiler_kit", "newer/profiler_kit")
    for name, anchor, added in (
        ("axes", "_ROWS = (\n", '    Axis("made_up", choice("off", "on"), "off, on", reference="off"),\n'),
        ("config", '    sharding: str = "ddp"\n', "    made_up: str = 'off'\n"),
    ):
        file = Path(f"newer/profiler_kit/core/{name}.py")
        file.write_text(file.read_text().replace(anchor, anchor + added))
    options = "--made-up", "off,on", "--rounds", "1", "--steps", "2", "--no-trace", "--no-mlflow", "--format", "json"
    done = profkit("run", *options, str(SCRIPTS / "plain.py"), cwd=".", PYTHONPATH=str(Path("newer").absolute()))
    off, on = json.loads(done.stdout)["results"]
    assert (off["status"], on["status"], on["step_ms"]) == ("ok", "unsupported", None), done.stderr
    assert "profkit cannot set --made-up in a script." in done.stdout
