from pathlib import Path

import pytest
from support.program import ROOT

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.launch_env import filled
from profiler_kit.measure.request.studies import read_request
from profiler_kit.measure.request.study import ScriptCall

PLAIN = """[defaults]
model = "unet"
time = 5

[study.layouts]
memory_format = ["channels_first", "channels_last"]
batch_size = 2

[study.knobs]
set = {"cudnn.benchmark" = [true, false]}
"""


def read(content, **given):
    Path("study.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_request(given, "study.toml")


def test_studies_start_from_the_defaults():
    layouts, knobs = read(PLAIN).studies
    assert layouts.axes == {"model": ["unet"], "batch_size": [2], "memory_format": ["channels_first", "channels_last"]}
    assert (knobs.name, knobs.axes["set.cudnn.benchmark"], knobs.plan.time_s) == ("knobs", [True, False], 5)


def test_the_command_line_wins():
    layouts, _ = read(PLAIN, batch_size="8", time="1").studies
    assert (layouts.axes["batch_size"], layouts.plan.time_s) == ([8], 1)


@pytest.mark.parametrize(
    "typed",
    [
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace("\n", "\r\n"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace("memory_format", "Memory-Format").replace("[defaults]", "[Defaults]"),
        PLAIN.replace('"channels_last"', '" Channels-Last "'),
        PLAIN.replace("= 2", '= ["2"]').replace("= 5", '= "5"').replace('"unet"', '["unet"]'),
        PLAIN.replace('["channels_first", "channels_last"]', '"nchw, nhwc"'),
        PLAIN.replace('set = {"cudnn.benchmark" = [true, false]}', "set.cudnn.benchmark = [true, false]"),
        PLAIN.replace("[defaults]\n", ""),
    ],
)
def test_a_file_as_people_type_it_gives_the_same(typed):
    assert read(typed) == read(PLAIN)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (PLAIN.replace("batch_size", "bach_size"), "study 'layouts'.*Did you mean batch_size"),
        (PLAIN.replace("[defaults]", "[defualts]"), "Did you mean defaults"),
        (PLAIN.replace('"unet"', "unet"), "not valid TOML.*line 2"),
        (PLAIN + "#" * 1_000_000, "over 1 MB"),
        (f'model = "all"\nbatch_size = {list(range(1, 68))}', "1,005 configs"),
        ("model = " + "[" * 100_000, "more than 32 levels"),
        (b"time = 5\nmodel = '\xff'", "not UTF-8 text at line 2"),
        (PLAIN.encode("utf-16"), "is UTF-16"),
        (PLAIN.encode("utf-16-le"), "invisible character at line 1: U.0000"),
        (PLAIN.replace("time =", "time\xa0=").replace("\n", "\r\n"), "at line 3: U.00A0 NO-BREAK SPACE"),
        (PLAIN.replace("batch_size", "\u200bbatch_size"), "at line 7: U.200B ZERO WIDTH SPACE"),
        (PLAIN.replace("[study.layouts]", "[compile]"), r"written \[study.compile\]"),
        (PLAIN.replace("[study.knobs]", "").replace("[study.layouts]", "[[study]]"), "with .study.NAME"),
        (PLAIN + "runs_dir = 'a'", "applies to the whole run"),
        ("dry_run = true", "on the command line"),
        ("trace_after = 3", "option of `profkit watch`"),
        ("", "No model"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused(content, said):
    with pytest.raises(ProfkitError, match=said):
        read(content)


@pytest.mark.parametrize(
    ("in_file", "typed"),
    [('"010"', "010"), ('"010,10"', "010,10"), ("[1.10, 1e-3, 0.5]", "1.10,1e-3,0.5"), ("true", "true"),
     ("[false, 'False']", "false,False"), ("'none'", "none"), ("[8, 16]", "8,16")],
)  # fmt: skip
def test_a_script_gets_a_files_arg_as_it_is_spelled_there(in_file, typed):
    Path("study.toml").write_text(f"time = 1.50\n[study.a]\narg.x = {in_file}")
    (study,) = read_request({}, "study.toml", script=ScriptCall("train.py", ["{x}"])).studies
    assert ([filled(["{x}"], {"x": x})[0] for x in study.axes["arg.x"]], study.plan.time_s) == (typed.split(","), 1.5)


def test_a_builder_gets_a_files_arg_as_a_value():
    (study,) = read("model = 'gpt'\narg = {rate = [1e-3, 1.10], bias = true, depth = '2'}").studies
    assert [study.axes[f"arg.{key}"] for key in ("rate", "bias", "depth")] == [[0.001, 1.1], [True], [2]]


def test_a_scripts_baseline_is_spelled_as_its_arg():
    (study,) = read_request({"arg": "x=010,10", "baseline": "x=010"}, script=ScriptCall("train.py", ["{x}"])).studies
    assert (study.axes["arg.x"], study.baseline) == (["010", 10], {"x": "010"})


@pytest.mark.parametrize("example", sorted((ROOT / "docs/examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_plan_a_comparison(example, cli):
    done = cli("run", "--config", str(example), "--dry-run")
    assert (done.code, "baseline" in done.out) == (0, True), done.err
