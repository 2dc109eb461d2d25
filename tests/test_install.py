"""The built wheel, away from the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from support.program import ROOT


def call(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True)


def test_the_wheel_is_whole_and_runs_beside_a_users_models_without_mlflow(tmp_path):
    sources = [path for folder in ("profiler_kit", "models") for path in (ROOT / folder).rglob("*")]
    sources = [path.relative_to(ROOT) for path in sources if path.is_file() and "__pycache__" not in path.parts]
    for path in (*sources, *map(Path, ("pyproject.toml", "README.md", "LICENSE"))):
        ("copy" / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / path, "copy" / path)
    built = call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index", "./copy")
    assert built.returncode == 0, built.stderr
    (wheel,) = Path().glob("*.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if "dist-info" not in name}
    assert packed == {str(path) if path.parts[0] != "models" else f"profiler_kit_{path}" for path in sources}

    # An environment with this one's packages, less profkit and MLflow.
    call(sys.executable, "-m", "venv", "--without-pip", "env")
    (site,) = Path("env").glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith(("mlflow", "profiler_kit", "__editable__", "__pycache__")):
            (site / package.name).symlink_to(package)
    assert call("env/bin/python", "-m", "pip", "install", "--no-deps", "--no-index", wheel).returncode == 0

    Path("models").mkdir()
    Path("models/__init__.py").write_text("raise SystemExit('the models of the user')")
    command = ["env/bin/profkit", "run", "-m", "unet", "--channels-last", "--arg", "width=4", "--steps", "3"]
    refused = call(*command)
    assert (refused.returncode, "--no-mlflow" in refused.stderr) == (2, True)
    done = call(*command, "--no-mlflow", "--format", "json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["results"][0]["code"]["file"].startswith(str(tmp_path / "env"))
