from pathlib import Path

import pytest
from support.program import ROOT

from profiler_kit.core.errors import ProfkitError
from profiler_kit.measure.request.studies import read_request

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
        PLAIN.encode("utf-16"),
        PLAIN.replace("\n", "\r\n"),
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
        (b"model = '\xff'", "not UTF-8"),
        ("", "No model"),
    ],
    ids=lambda value: repr(value[:20]),
)
def test_a_bad_file_is_refused(content, said):
    with pytest.raises(ProfkitError, match=said):
        read(content)


@pytest.mark.parametrize("example", sorted((ROOT / "docs/examples").glob("*.toml")), ids=lambda path: path.name)
def test_the_examples_plan_a_comparison(example, cli):
    done = cli("run", "--config", str(example), "--dry-run")
    assert (done.code, "baseline" in done.out) == (0, True), done.err
