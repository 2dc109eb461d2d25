"""A trial sees its own writes as the real run would, and the originals stay as they are."""

import glob
import multiprocessing
import os
import shutil
import tempfile
from pathlib import Path

from hypothesis import example, given, settings, strategies as st

from profiler_kit.runtime.sandbox.redirect import Redirect

PATHS = ["old.txt", "new.txt", "old", "old/a.txt", "old/b.txt", "new", "new/a.txt", "link", "link/a.txt", "old/../x"]
PATHS += ["latest"]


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
}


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
    (folder / "link").symlink_to("old")
    (folder / "latest").symlink_to("old.txt")
    return folder


def play(folder, steps, scratch, answer):
    os.chdir(folder)
    if scratch:
        Redirect(scratch, []).install()
    outcomes = []
    for name, a, b in steps:
        try:
            outcomes.append(OPERATIONS[name](a, b))
        except OSError:
            outcomes.append("failed")
    answer.send((outcomes, contents(".")))


def outcome(folder, steps, scratch=None):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=play, args=(folder, steps, scratch, theirs))
    child.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        child.join()


@settings(max_examples=150)
@example([("write", "old.txt", ""), ("read", "latest", ""), ("remove", "old.txt", ""), ("read", "latest", "")])
@given(st.lists(st.tuples(*map(st.sampled_from, (sorted(OPERATIONS), PATHS, PATHS))), min_size=1, max_size=8))
def test_any_file_operations_give_what_they_would_for_real_and_change_nothing(steps):
    with tempfile.TemporaryDirectory() as folder:
        real, protected = project(f"{folder}/real"), project(f"{folder}/protected")
        before = contents(protected)
        assert outcome(protected, steps, f"{folder}/scratch") == outcome(real, steps)
        assert contents(protected) == before
