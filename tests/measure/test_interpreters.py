"""Workers in another environment."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from support.program import PADDLE_TOYS

from profiler_kit import ProfkitError


def environment(name, without):
    """This one's packages, less some."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", name], check=True)
    (site,) = Path(name).glob("lib/*/site-packages")
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not package.name.startswith((*without, "profiler_kit", "__editable__", "__pycache__")):
            (site / package.name).symlink_to(package)
    return name


def test_workers_run_where_neither_profkit_nor_torch_is_installed(measure, tmp_path):
    Path("where.py").write_text(
        f"import runpy, sys\nopen('prefix', 'w').write(sys.prefix)\nbuild = runpy.run_path({PADDLE_TOYS!r})['convnet']"
    )
    python = f"paddle={environment('other', ['torch', 'mlflow', 'rich', 'typer', 'scipy'])}"
    (result,) = measure("where.py:build", framework="paddle", python=python, trace=True).results
    assert (result.status, result.analysis.steps, Path("prefix").read_text()) == ("ok", 3, str(tmp_path / "other"))


def test_what_is_missing_comes_with_its_install_command(measure):
    python = f"{environment('other', ['paddle', 'msgspec'])}/bin/python"
    with pytest.raises(ProfkitError, match="other/bin/python -m pip install paddlepaddle msgspec"):
        measure("resnet50", framework="paddle", python=python)


@pytest.mark.parametrize(("python", "said"), [("no/such/python", "Cannot run --python"), ("true", "is no Python")])
def test_what_is_no_python_is_refused(measure, python, said):
    with pytest.raises(ProfkitError, match=said):
        measure("unet", python=python)
