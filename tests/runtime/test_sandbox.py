"""A trial sees its own writes as the real run would, and the originals stay as they are."""

import glob
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import pytest
from hypothesis import example, given, settings, strategies as st

from profiler_kit.runtime.sandbox import kernel
from profiler_kit.runtime.sandbox.caches import caches
from profiler_kit.runtime.sandbox.copies import Copies
from profiler_kit.runtime.sandbox.redirect import Redirect
from profiler_kit.runtime.sandbox.supervisor import Supervisor

PATHS = ["old.txt", "new.txt", "old", "old/a.txt", "old/b.txt", "new", "new/a.txt", "link", "link/a.txt", "old/../x"]
PATHS += ["latest"]
OLD_TIME = 1e9


def write(path, mode):
    with open(path, mode) as file:
        file.write("more")
        return file.name


OPERATIONS = {
    "read": lambda a, b: Path(a).read_text(),
    "write": lambda a, b: write(a, "w"),
    "append": lambda a, b: write(a, "a"),
    "create": lambda a, b: write(a, "x"),
    "update": lambda a, b: write(a, "r+"),
    "mkdir": lambda a, b: os.mkdir(a),
    "makedirs": lambda a, b: os.makedirs(a, exist_ok=True),
    "remove": lambda a, b: os.remove(a),
    "rmdir": lambda a, b: os.rmdir(a),
    "rmtree": lambda a, b: shutil.rmtree(a),
    "replace": lambda a, b: os.replace(a, b),
    "copy": shutil.copy2,
    "symlink": lambda a, b: os.symlink(os.path.basename(a), b),
    "touch": lambda a, b: Path(a).touch(),
    "glob": lambda a, b: sorted(glob.glob(f"{a}/*")),
    "time": lambda a, b: os.path.isfile(a) and os.path.getmtime(a) == OLD_TIME,
}
COMMANDS = {
    "cat": "cat $1",
    "append": "echo more >>$1",
    "cp": "cp -a $1 $2",
    "mv": "mv $1 $2",
    "rm": "rm -rf $1",
    "mkdir": "mkdir -p $1/deep/er",
    "chmod": "chmod 700 $1 && test -f $1 && stat -c %a $1",
    "touch": "touch -d @5 $1 && test -f $1 && stat -c %Y $1",
    "ln": "ln -sfn $(basename $1) $2",
    "tar": "tar c $1 | tar x -C $2",
    "find": "find $1 -printf '%p %y\\n' | sort",
    "enter": "cd $1 && echo more >made && ls . .. && basename $(/bin/pwd)",
    "rename": "mkdir made && cd made && mv ../made ../done && echo more >file",
    "run": "echo '#!/bin/sh\necho ran' >$1 && chmod +x $1 && ./$1",
}


def shell(command, a, b):
    done = subprocess.run(["sh", "-c", command, "sh", a, b], capture_output=True)
    return done.returncode == 0 and done.stdout


ALL_OPERATIONS = OPERATIONS | {f"sh {name}": partial(shell, command) for name, command in COMMANDS.items()}


def contents(folder):
    found = {}
    for root, folders, files in os.walk(folder):
        for path in (Path(root, name) for name in folders + files):
            found[str(path.relative_to(folder))] = (
                os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()
            )
    return found


def project(parent):
    (folder := Path(parent, "project")).mkdir(parents=True)
    (folder / "old").mkdir()
    (folder / "old.txt").write_text("an old file")
    (folder / "old/a.txt").write_text("an old file below")
    os.utime(folder / "old.txt", (OLD_TIME, OLD_TIME))
    (folder / "link").symlink_to("old")
    (folder / "latest").symlink_to("old.txt")
    return folder


def play(folder, steps, prepare, answer):
    os.chdir(folder)
    prepare()
    outcomes = []
    for name, a, b in steps:
        try:
            outcomes.append(ALL_OPERATIONS[name](a, b))
        except OSError:
            outcomes.append("failed")
    answer.send((outcomes, contents(str(folder))))


def outcome(folder, steps, prepare=lambda: None):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=play, args=(folder, steps, prepare, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


def sandbox(scratch, mode="supervised", caches=None):
    """What a process calls to become a trial."""
    files = Copies(f"{scratch}/trial", f"{scratch}/memory", [], caches or {})
    supervisor = mode != "without a supervisor" and Supervisor(files)

    def prepare():
        if mode == "first Landlock":
            kernel.landlock_version = lambda: 1
        if supervisor:
            kernel.allow_writes_only_in([f"{scratch}/trial", f"{scratch}/memory"], ["/dev"])
            supervisor.attach()
        if mode != "first Landlock":  # So in that mode Python stands for a native library.
            Redirect(files, supervised=bool(supervisor)).install()

    return prepare


def facts(folder):
    return contents(folder), [(each.lstat().st_mode, each.lstat().st_ctime_ns) for each in sorted(folder.rglob("*"))]


def check(steps, mode):
    with tempfile.TemporaryDirectory() as folder:
        real, protected = project(f"{folder}/real"), project(f"{folder}/protected")
        before = facts(protected)
        assert outcome(protected, steps, sandbox(folder, mode)) == outcome(real, steps)
        assert facts(protected) == before


def steps_of(operations):
    return st.lists(st.tuples(*map(st.sampled_from, (sorted(operations), PATHS, PATHS))), min_size=1, max_size=8)


@pytest.mark.parametrize("mode", ["supervised", "first Landlock", "without a supervisor"])
@settings(max_examples=100)
@example([("write", "old.txt", ""), ("read", "latest", ""), ("remove", "old.txt", ""), ("read", "latest", "")])
@example([("remove", "link", ""), ("read", "link/a.txt", "")])
@example([("remove", "link", ""), ("makedirs", "link/a.txt", ""), ("rmtree", "old", ""), ("glob", "old", "")])
@example([("replace", "old.txt", "old/b.txt"), ("time", "old/b.txt", "")])
@given(steps_of(OPERATIONS))
def test_pythons_file_operations_give_what_they_would_for_real_and_change_nothing(mode, steps):
    check(steps, mode)


@pytest.mark.parametrize("mode", ["supervised", "first Landlock"])
@settings(max_examples=40)
@example([("append", "old.txt", ""), ("sh rm", "old.txt", "")])
@example([("mkdir", "new", ""), ("sh enter", "new", ""), ("sh run", "new/a.txt", ""), ("sh find", ".", "")])
@example([("sh rename", "", ""), ("sh find", ".", "")])
@example([("sh chmod", "old.txt", ""), ("sh touch", "old/a.txt", ""), ("sh find", ".", "")])
@given(steps_of(ALL_OPERATIONS))
def test_so_do_those_of_other_programs(mode, steps):
    check(steps, mode)


def test_a_module_that_a_trial_writes_can_be_imported(tmp_path):
    code = "import os; open('made.py', 'w').write('X = 5'); import made; print(made.X, os.getcwd())"
    os.utime(folder := project(tmp_path), (1, 1))
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, preexec_fn=sandbox(tmp_path), capture_output=True)
    assert (done.stdout.split(), (folder / "made.py").exists()) == ([b"5", bytes(folder)], False)


def test_a_trial_adds_to_a_cache_and_changes_nothing_that_was_there(tmp_path):
    real, cache = project(tmp_path / "real"), project(tmp_path / "cache")
    for folder in (real, cache):
        (folder / "entry-1").mkdir()
        (folder / "entry-1/kernel").write_text("compiled")
    steps = [("write", "old.txt", ""), ("write", "old/checkpoint", ""), ("remove", "old/a.txt", "")]
    steps += [("write", "entry-1/kernel", ""), ("write", "entry-1/other", ""), ("mkdir", "output", "")]
    steps += [("mkdir", "new", ""), ("write", "new/part", ""), ("replace", "new/part", "new/whole")]
    steps += [("replace", "new", "entry-2"), ("write", "lock", ""), ("remove", "lock", ""), ("rmtree", "old", "")]
    before = contents(cache)
    prepare = sandbox(tmp_path, caches={str(cache): r"entry-\d|new"})
    assert outcome(cache, steps, prepare) == outcome(real, steps)
    assert contents(cache) == before | {"entry-1/other": "more", "entry-2": True, "entry-2/whole": "more"}


def test_only_a_variable_that_names_a_folder_opens_a_cache(tmp_path, monkeypatch):
    environment = {"HOME": str(tmp_path), "HF_HUB_CACHE": "", "TRITON_CACHE_DIR": "~/kernels"}
    monkeypatch.setattr(os, "environ", environment)
    (tmp_path / "kernels").mkdir()
    found = [each for each in caches(tmp_path / "scratch", []) if not each.startswith(f"{tmp_path}/scratch")]
    assert found == [f"{tmp_path}/kernels"]


@pytest.mark.parametrize(
    ("folder", "named", "adds"), [("scratch", "", False), ("cache", "", True), ("cache", "/cache/out", False)]
)
def test_a_new_output_is_not_taken_for_an_entry_of_a_cache(folder, named, adds, tmp_path, monkeypatch):
    (cache := tmp_path / folder).mkdir()
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path), "TRITON_CACHE_DIR": str(cache)})
    prepare = sandbox(tmp_path, caches=caches(tmp_path / "own", [f"{tmp_path}{named}"]))
    outcome(cache, [("mkdir", "run7", ""), ("mkdir", "A" * 52, "")], prepare)
    assert sorted(os.listdir(cache)) == ["A" * 52] + ["run7"] * adds


def test_a_trial_may_not_write_where_the_user_may_not(tmp_path):
    (folder := project(tmp_path)).chmod(0o555)
    (folder / "old.txt").chmod(0o444)
    code = f"""
import sys; sys.path.insert(0, {os.path.dirname(__file__)!r})
from test_sandbox import outcome, sandbox
steps = [("write", "old.txt", ""), ("mkdir", "new", ""), ("remove", "link", ""), ("append", "old/a.txt", "")]
print(*outcome({str(folder)!r}, steps, sandbox({str(tmp_path)!r}))[0])
"""
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    said = subprocess.check_output([*unprivileged, sys.executable, "-B", "-c", code], text=True)
    assert said.split() == ["failed", "failed", "failed", "old/a.txt"]
