"""The command that a report gives, pasted into a shell."""

import os
import subprocess
from pathlib import Path

import pytest
from hypothesis import example, given, strategies as st
from support import made_up

from profiler_kit.core import allocators, edits, shell
from profiler_kit.core.edits import Argument, Edits
from profiler_kit.core.options import read_options
from profiler_kit.core.result import Script
from profiler_kit.core.secrets import Secrets
from profiler_kit.measure.request import scripts
from profiler_kit.measure.request.study import ScriptCall
from profiler_kit.reports import markdown, terminal
from profiler_kit.reports.document import Items, Listing, Paragraph
from profiler_kit.reports.recommendation import how_to_apply

WORDS = st.lists(
    st.sampled_from([*"\"'\\ \t\n\r$`!*?{}[]()<>|&;#~,=-é\x1b\u2028\ue000", "a", "--lr", "{ms}", "{1..3}", "$HOME"]),
    max_size=8,
).map("".join)


@pytest.fixture(scope="module", autouse=True)
def profkit_that_prints_its_arguments(tmp_path_factory):
    program = tmp_path_factory.mktemp("bin") / "profkit"
    program.write_text('#!/bin/sh\nprintf \'%s\\0\' "$GIVEN" "$@"\n')
    program.chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
        yield


def advice(arguments, **choice):
    call = ScriptCall("my train.py", arguments)
    config = scripts.without_secrets(call, scripts.config_of(call, {"precision": "bf16"} | choice, script="file"))
    run = made_up.run(made_up.result([1.0]))
    run.script = Script(arguments=Secrets().hide_arguments(arguments))
    return how_to_apply(run, config, config, ["pass"], "To apply it:")


def pasted(command, **env):
    done = subprocess.run(["bash", "-c", command], env=os.environ | env, capture_output=True)
    return done.stdout.decode().split("\0")[:-1] or done.stderr.decode()


def in_terminal(parts):
    return terminal.render(parts, width=40).partition("trains with it:\n")[2].partition("\n\n")[0]


@given(st.lists(WORDS.filter(lambda word: "***" not in word), max_size=12))
@example(["--cfg", '{"lr": 0.1}', "{it's}", "", "--", "a" * 200 + " b"])
def test_the_script_gets_the_same_arguments(arguments):
    parts, expected = advice(arguments), ["", "watch", "--precision", "bf16", "my train.py", *arguments]
    assert pasted(in_terminal(parts)) == expected
    assert pasted(markdown.render(parts).partition("`sh\n")[2].rstrip().rpartition("\n")[0]) == expected


@given(WORDS.filter(lambda word: "***" not in word))
@example("0,1")
@example("")
def test_the_script_gets_the_same_variable(value):
    from_shell, *words = pasted(in_terminal(advice([], **{"env.GIVEN": value})))
    if "--env" in words:
        (from_shell,) = read_options("run", {"env": words[words.index("--env") + 1]})["env"]["GIVEN"]
    assert from_shell == value


def test_a_command_is_pasted_as_typed_with_its_own_ranks():
    call = ScriptCall("torchrun", ["--nproc-per-node", "{n}", "train.py"])
    config = scripts.config_of(call, {"precision": "bf16", "arg.n": 2, "ranks": 2}, script="command")
    run = made_up.run(made_up.result([1.0]))
    run.script = scripts.stored(call)
    words = pasted(in_terminal(how_to_apply(run, config, config, ["pass"], "To apply it:")))
    assert words == ["", "watch", "--precision", "bf16", "torchrun", "--nproc-per-node", "2", "train.py"]


def test_a_secret_comes_from_a_variable_or_nothing_starts():
    arguments = ["--token", "hunter2", "--db", "pg://me:hunter3@db/a b", "--password={pwd}", "--n", "{n}"]
    parts = advice(arguments, **{"arg.pwd": "hunter4", "arg.n": 3, "env.GIVEN": "https://me:hunter5@host"})
    assert "hunter" not in terminal.render(parts)
    assert parts[-1].text == "Secrets are left out of it. Set GIVEN, PROFKIT_SECRET_1, PROFKIT_SECRET_2, pwd first."
    known = {"GIVEN": "a, b", "PROFKIT_SECRET_2": "me:hunter3", "pwd": "hunter4"}
    assert "PROFKIT_SECRET_1: parameter null or not set" in pasted(in_terminal(parts), **known)
    words = pasted(in_terminal(parts), **known, PROFKIT_SECRET_1="hunter2")
    assert (words[0], words[5:]) == ("a, b", [*arguments[:4], "--password=hunter4", "--n", "3"])


def test_what_belongs_in_the_shell_is_a_command_and_no_comment():
    baseline, config = (made_up.result([1.0], **each).config for each in ({}, {"env": {"GIVEN": "it's $HOME"}}))
    recipe = [*allocators.recipe("retain"), "model.compile()"]
    _, commands, code = how_to_apply(made_up.run(made_up.result([1.0])), baseline, config, recipe, "To apply it:")
    assert (commands.language, code.language, code.lines) == ("sh", "python", ["model.compile()"])
    assert pasted("\n".join([*commands.lines, 'profkit "$MALLOC_MMAP_MAX_"'])) == ["it's $HOME", "0"]


def test_a_script_that_needs_no_edit_gets_its_own_command():
    call, run = ScriptCall("train.py", ["--ms", "{ms}"]), made_up.run(made_up.result([1.0]))
    run.script = scripts.stored(call)
    baseline, config = (scripts.config_of(call, {"arg.ms": ms}, script="file") for ms in (1, 2))
    assert how_to_apply(run, baseline, config, [], "")[1:] == [Listing(["python train.py --ms 2"], "sh")]


@pytest.mark.parametrize("code", [[], ["pass"]])
def test_a_changed_option_of_the_script_is_in_a_command(code):
    call, run = ScriptCall("train.py", ["--debug", "--jobs=0", "data"]), made_up.run(made_up.result([1.0]))
    run.script = scripts.stored(call)
    baseline, config = (scripts.config_of(call, given, script="file") for given in ({}, {"workers": 4}))
    options = [Argument(("--jobs",), ("--jobs", "4")), Argument(("--debug",), (), takes_value=False)]
    parts = how_to_apply(run, baseline, config, [*code, *edits.recipe(Edits(arguments=options))], "")
    assert Listing(["python train.py --jobs 4 data"], "sh") in parts and "#" not in terminal.render(parts)


def test_a_command_within_a_sentence_stays_on_one_line():
    text = "There is something that you can try: `profkit run --resume abc`."
    assert terminal.render([Paragraph(text), Items([("", text)])], width=48).count("`profkit run --resume abc`") == 2


@pytest.mark.parametrize(
    ("folder", "word"), [("profkit-runs/1", "1"), ("profkit-runs/a b/1", "profkit-runs/a b/1"), ("-r/1", "./-r/1")]
)
def test_a_run_is_named_so_that_it_is_found(folder, word):
    assert pasted(f"profkit {shell.run_word(str(Path(folder).absolute()))}") == ["", word]
