"""`--against` and `--fail-slower`, in a real repository."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import profiler_kit
from profiler_kit.core.catalog import Source
from profiler_kit.runtime.worker.isolation import check_isolation

MODEL = """
import time, torch
from profiler_kit import Workload
from speed import PAUSE_S

def build(batch_size):
    model = torch.nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: time.sleep(PAUSE_S))
    return Workload(model=model, batch=torch.randn(batch_size, 2))
"""
GATE = [
    "run",
    "-m",
    "net.py:build",
    "--fail-slower",
    "5%",
    "--steps",
    "3",
    "--warmup",
    "1",
    "--no-mlflow",
    "--no-trace",
]


def git(*arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.fixture(autouse=True)
def repository():
    Path("net.py").write_text(MODEL)
    Path("speed.py").write_text("PAUSE_S = 0.015")
    Path(".gitignore").write_text("profkit-runs")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")


@pytest.mark.parametrize(
    ("change", "code", "verdict"),
    [("PAUSE_S = 0.05", 3, "slower"), ("PAUSE_S = 0.002", 0, "faster"), ("PAUSE_S = 1 / 0", 1, None)],
)
def test_the_working_tree_against_a_commit(cli, change, code, verdict):
    Path("speed.py").write_text(change)
    before = git("status", "--porcelain"), git("stash", "list"), git("worktree", "list")
    done = cli(*GATE, "--against", "HEAD", "--format", "json")
    old, new = json.loads(done.out)["results"]
    assert (done.code, (new["comparison"] or {}).get("verdict")) == (code, verdict)
    assert (old["status"], old["code"]["git_commit"]) == ("ok", git("rev-parse", "HEAD").strip())
    assert (git("status", "--porcelain"), git("stash", "list"), git("worktree", "list")) == before
    assert Path("speed.py").read_text() == change
    assert old["applied"]["dtypes"] and bool(new["applied"]) == (verdict is not None)


def test_an_unsupported_candidate_is_no_pass(cli):
    assert cli(*GATE, "--compile", "off,xla").code == 1


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--against", "nowhere"], "no commit 'nowhere'"),
        (["--against=--output=x"], "no commit"),
        ([], "something to compare with"),
        (["--against", "HEAD", "--rounds", "2"], "--rounds 5"),
    ],
)
def test_a_gate_that_could_not_judge_is_refused(cli, arguments, said):
    done = cli(*GATE, *arguments)
    assert (done.code, said in done.err) == (2, True), done.err


def gate(cli, *more):
    done = cli(*GATE, "--against", "HEAD", *more)
    return done.code, " ".join((done.out + done.err).split())


def test_a_repository_below_pythons_prefix_is_not_taken_for_installed(cli, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(Path.cwd().parent))
    Path("speed.py").write_text("PAUSE_S = 0.05")
    code, said = gate(cli, "--format", "markdown")
    assert code == 3 and said.count(git("rev-parse", "HEAD")[:10]) == 2 and profiler_kit.load_run().id in said


def test_an_installed_copy_counts_only_if_it_is_the_working_trees_code(cli, tmp_path_factory):
    Path("sub").mkdir()
    Path("sub/pyproject.toml").touch()
    git("mv", "speed.py", "sub")
    git("add", ".")
    git("commit", "-m", "second")
    (site := tmp_path_factory.mktemp("env") / "site-packages").mkdir()
    shutil.copy("sub/speed.py", site)
    Path("sub/speed.py").write_text("PAUSE_S = 0.05")
    Path("net.py").write_text(f"import sys\nsys.path.append({str(site)!r})\n{MODEL}")
    git("commit", "-m", "third", "net.py")
    code, said = gate(cli)
    assert code == 2 and "installed copy" in said
    shutil.copy("sub/speed.py", site)
    assert gate(cli)[0] == 3


def test_the_baseline_has_generated_files_and_its_own_submodules(cli, tmp_path_factory):
    library = tmp_path_factory.mktemp("library")
    (library / "pause.py").write_text("PAUSE_S = 0.015")
    for command in (["init"], ["add", "."], ["commit", "-m", "first"]):
        git("-C", str(library), *command)
    git("-c", "protocol.file.allow=always", "submodule", "add", str(library), "library")
    Path("speed.py").write_text("import _version\nfrom library.pause import PAUSE_S")
    Path("_version.py").touch()
    Path(".gitignore").write_text("profkit-runs\n_version.py")
    git("commit", "-am", "second")
    Path("library/pause.py").write_text("PAUSE_S = 0.05")
    assert gate(cli)[0] == 3


def test_history_keeps_two_projects_apart(measure, monkeypatch):
    runs_dir = Path("runs").absolute()
    for name in ("one", "two", "clone-of-two"):
        git("clone", ".", name)
        git("-C", name, "remote", "set-url", "origin", f"git@example.invalid:team/{name[-3:]}.git")
        with monkeypatch.context() as patch:
            patch.chdir(name)
            measure("net.py:build", runs_dir=runs_dir)
    assert [each.project for each in profiler_kit.history(runs_dir=runs_dir).sightings] == ["two", "two"]


@pytest.mark.parametrize("place", ["another checkout", "site-packages"])
def test_a_copy_from_elsewhere_or_in_an_unknown_layout_is_refused(place, tmp_path_factory, monkeypatch):
    (folder := tmp_path_factory.mktemp("elsewhere") / place).mkdir()
    (folder / "copied.py").write_text("PAUSE_S = 1")
    monkeypatch.setitem(sys.modules, "copied", SimpleNamespace(__file__=str(folder / "copied.py")))
    source = Source(target="", own_tree=str(Path.cwd()), own_code={"copied.py": ["another digest"]})
    if place == "site-packages":
        (record := folder / "copied-1.dist-info").mkdir()
        (record / "direct_url.json").write_text(json.dumps({"url": Path("sub").absolute().as_uri()}))
        (record / "RECORD").write_text("copied.py,,")
        monkeypatch.syspath_prepend(folder)
        source = Source(target="", own_tree="/export", off_limits=str(Path.cwd()))
    with pytest.raises(profiler_kit.ProfkitError, match="copied was imported from an installed copy"):
        check_isolation(source)


def test_an_absolute_path_into_the_repository_names_each_sides_own_file(cli):
    Path("net.py").write_text(
        MODEL.replace("(batch_size):", "(batch_size, file):\n    PAUSE_S = float(open(file).read())")
    )
    Path("pause.txt").write_text("0.015")
    git("add", ".")
    git("commit", "-m", "second")
    Path("pause.txt").write_text("0.05")
    assert gate(cli, "--arg", f"file={Path('pause.txt').absolute()}")[0] == 3
