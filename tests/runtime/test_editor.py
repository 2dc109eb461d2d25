"""Edits keep a file's comments, layout, encoding and line endings, and their diff applies."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

from profiler_kit.core.edits import Argument, CannotEdit, changed_lines, diff, new_arguments, new_files, recipe
from profiler_kit.core.lines import Line, SampledLines
from profiler_kit.core.source import with_source
from profiler_kit.runtime.editor import Editor
from profiler_kit.runtime.source_file import called


def edits_of(source, change, name="train.py"):
    path = Path(name).absolute()
    path.write_bytes(source if isinstance(source, bytes) else source.encode())
    editor = Editor([str(path)])
    with editor.setting("workers"):
        change(editor, editor.file(str(path)))
    return editor.result()


def after(source, change):
    edits = edits_of(source, change)
    return edits.left_out.get("workers") or next(iter(new_files(edits).values()), source.encode()).decode()


def calls(file, name):
    return [each for each in file.calls if called(each) == name]


def two_workers(editor, file):
    editor.set_keyword(file, calls(file, "load")[0], "workers", 2)


def no_collections(editor, file):
    for call in calls(file, "collect"):
        editor.remove_call(file, call)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("load()", "load(workers=2)"),
        ("load('é', (a + b))  # (why)\n", "load('é', (a + b), workers=2)  # (why)\n"),
        ("load(a, workers=min(1, n), b=1)\n", "load(a, workers=2, b=1)\n"),
        ("load(\n\ta,\n\tb=1,  # x, )\n)\n", "load(\n\ta,\n\tb=1,  # x, )\n\tworkers=2,\n)\n"),
        ("load(\n  a  # one, two\n)\n", "load(\n  a, workers=2  # one, two\n)\n"),
        ("N = 0  # kept\nload(workers=N)\n", "N = 2  # kept\nload(workers=N)\n"),
        ("N = 0\nload(workers=N)\nprint(N)\n", "N = 0\nload(workers=2)\nprint(N)\n"),
        ("load(a, **self.more)\n", 'load(a, **{**self.more, "workers": 2})\n'),
        ("load(a, **more, **rest)\n", "the call at train.py:1 unpacks its arguments, which may hold workers"),
        ("load(*some)\n", "the call at train.py:1 unpacks its arguments, which may hold workers"),
        ("load(x for x in y)\n", "the edited code does not parse"),
    ],
)
def test_a_keyword_is_set_where_its_value_comes_from(old, new):
    assert after(old, two_workers) == new


def test_a_line_within_a_call_is_shown_with_that_call():
    edits = edits_of("x = wrap(data.load(\n    a,\n))\n", two_workers)
    assert changed_lines(edits) == ["train.py:3, in data.load(...)", "+ workers=2,"]
    assert recipe(edits) == ["# train.py:3, before that line, in data.load(...)", "workers=2,"]
    edits = edits_of("if a:\n    load(b)\n", two_workers)
    assert changed_lines(edits) == ["train.py:2", "- load(b)", "+ load(b, workers=2)"]


def test_two_keywords_go_into_an_empty_call():
    def change(editor, file):
        two_workers(editor, file)
        editor.set_keyword(file, file.calls[0], "kind", "a")

    assert after("load()", change) == 'load(workers=2, kind="a")'


def test_the_scripts_own_option_is_given_and_its_code_stays():
    edits = edits_of(
        "parser.add_argument('-j', '--num-workers', type=int)\nload(workers=int(args.num_workers))", two_workers
    )
    assert (edits.edits, recipe(edits)) == ([], ["# start it with --num-workers 2"])
    for given in (["-j", "0", "data"], ["--num-workers=0", "data"]):
        assert new_arguments(given, edits.arguments) == ["--num-workers", "2", "data"]
    assert new_arguments(["--debug", "data"], [Argument(("--debug",), (), takes_value=False)]) == ["data"]


@pytest.mark.parametrize(
    ("option", "elsewhere", "is_given"),
    [
        ("type=int", "load(num_workers=args.n, persistent_workers=args.n > 0)\nprint(f'{args.n}')", True),
        ("type=int", "if not args.n:\n  gc.collect()", False),
        ("type=int", "Net(width=args.n)", False),
        ("action='store_true'", "", False),
    ],
)
def test_an_option_that_does_more_or_cannot_hold_the_value_is_left_and_the_code_edited(option, elsewhere, is_given):
    source = f"parser.add_argument('--n', {option})\nload(num_workers=int(args.n))\n{elsewhere}"
    edits = edits_of(source, lambda editor, file: editor.set_keyword(file, calls(file, "load")[0], "num_workers", 2))
    assert (bool(edits.arguments), [each.text for each in edits.edits]) == (is_given, [] if is_given else ["2"])


def test_a_switch_is_taken_out_only_if_it_was_given(monkeypatch):
    source = "parser.add_argument('--debug', action='store_true')\nload(debug=args.debug)"

    def change(editor, file):
        editor.set_keyword(file, file.calls[1], "debug", False)

    assert after(source, change).endswith("load(debug=False)")
    monkeypatch.setattr(sys, "argv", ["train.py", "--debug"])
    assert recipe(edits_of(source, change)) == ["# start it without --debug"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import gc\nfor x in y:\n  step()\n  if x % 2:\n    gc.collect()\n", "for x in y:\n  step()\n"),
        ("import gc\ngc.enable()\ngc.collect()  # why\n", "import gc\ngc.enable()\n"),
        ("if a:\n  gc.collect()\n  gc.collect()\nelse:\n  b()\n", "if a:\n  pass\nelse:\n  b()\n"),
        ("import os, gc, sys as s  # why\nstep()\ngc.collect()\n", "import os, sys as s  # why\nstep()\n"),
        ("if step():\n  gc.collect()\n", "if step():\n  pass\n"),
        ("if a:\n  b()\nelif c:\n  gc.collect()\n", "if a:\n  b()\nelif c:\n  pass\n"),
        ("step(); gc.collect()\n", "train.py:1 has several statements"),
        ("if a: gc.collect()\n", "train.py:1 has several statements"),
        ("print(gc.collect())\n", "train.py:1 uses the call's result"),
    ],
)
def test_a_call_is_taken_out_with_what_only_served_it(old, new):
    assert after(old, no_collections) == new


def test_edits_within_a_block_that_moves_left_get_its_new_indentation():
    def change(editor, file):
        block = next(each for each in file.nodes if isinstance(each, ast.With))
        editor.dissolve(file, block)
        editor.wrap(file, block.body[0], "with new():")
        editor.insert_after(file, block.body[0], ["if a:", "    b()"])
        no_collections(editor, file)

    old = "for x in y:\n\twith old():\n\t\t# why\n\t\ta = f(\n\t\t\tx)\n\t\tgc.collect()\n\t\tg()\n"
    assert after(old, change) == "for x in y:\n\t# why\n\twith new():\n\t\ta = f(\n\t\t\tx)\n\tif a:\n\t\tb()\n\tg()\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (
            "import os\nos.f()\nimport torch\nimport b\ng()",
            "import os\nos.f()\nimport torch\nimport b\n\ntorch.x()\ng()",
        ),
        (
            "import os\nos.f()\nfrom torch import nn\n",
            "import os\nos.f()\nimport torch\nfrom torch import nn\n\ntorch.x()\n",
        ),
        ("import a\ntorch = 1\n", "train.py uses the name torch for something else"),
    ],
)
def test_a_first_line_follows_the_imports_and_imports_nothing_earlier(old, new):
    assert after(old, lambda editor, file: editor.at_start("torch", ["torch.x()"])) == new


def test_a_patched_copys_slow_line_is_shown_with_that_copys_text():
    edits = edits_of("gc.collect()\nslow()\n", no_collections)
    line = Line(file="train.py", line=1, function="<module>", phase="other", ms_per_step=1)
    sampled = SampledLines(steps=1, samples=1, lines=[line], folder=str(Path.cwd()), edits=edits)
    assert with_source(sampled, [line]).source["train.py"][1] == "slow()"


@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-sp1", "-i"]])
@pytest.mark.parametrize(
    "source",
    [
        b"# coding: latin-1\r\nimport a  # \xe9\r\nload(\r\n  '\xe9',\r\n)\r\n",
        b"\xef\xbb\xbfload('\xc3\xa9\x0c\xe2\x80\xa8')",
    ],
)
def test_the_diff_applies_below_a_repositorys_root(source, tool, monkeypatch):
    subprocess.run(["git", "init", "-q"], check=True)
    Path("below").mkdir()
    monkeypatch.chdir("below")
    edits = edits_of(source, two_workers, "my train.py")
    (wanted,) = new_files(edits).values()
    Path("tune.patch").write_bytes(diff(edits, str(Path.cwd())))
    subprocess.run([*tool, "tune.patch"], check=True)
    assert Path("my train.py").read_bytes() == wanted
    assert wanted.replace(b"  workers=2,\r\n", b"").replace(b", workers=2", b"") == source != wanted
    with pytest.raises(CannotEdit, match="has changed since"):
        new_files(edits)
