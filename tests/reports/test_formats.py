import csv
import io

import pytest
from markdown_it import MarkdownIt
from support.made_up import around, changed, result, run

from profiler_kit.core.explanations import Finding
from profiler_kit.reports import data, markdown, terminal
from profiler_kit.reports.runs import describe
from profiler_kit.reports.text import figure, scaled

HOSTILE = "=1+1 [red]x[/red] <img src=x> | `a` *b* [c](http://d) @e \x1b[2J"


@pytest.fixture
def eight():
    settings = [
        {"precision": precision, "memory_format": layout, "compile": mode}
        for precision in ("fp32", "bf16")
        for layout in ("channels_first", "channels_last")
        for mode in ("off", "on")
    ]
    results = [result(around(12_000 / 1.2**at), 60_000, **each) for at, each in enumerate(settings)]
    results[-1] = changed(results[-1], recipe=["model = torch.compile(model)"])
    return run(*results)


@pytest.fixture
def hostile():
    made = run(result(around(10), args={"x": HOSTILE}), result(around(9), args={"x": "plain"}))
    made.results[0].findings.append(Finding("graph_breaks", HOSTILE))
    return made


def test_a_comparison_fits_80_columns_and_shows_only_what_varies(eight):
    text = terminal.render(describe(eight), 80)
    assert max(map(len, text.splitlines())) <= 80
    row = next(line for line in text.splitlines() if line.startswith("8 "))
    assert row.split() == ["8", "bf16", "channels_last", "compile=on", "3,349", "3.58x", "3.58-3.58", "faster"]
    for expected in ("Best: #8", "model = torch.compile(model)", "pays off after", "Samples/s", "Memory"):
        assert expected in text


def test_text_stays_text_in_the_terminal(hostile):
    text = terminal.render(describe(hostile), 400)
    assert "\x1b" not in text and "[red]x[/red]" in text


def test_text_stays_text_in_markdown(hostile):
    html = MarkdownIt("commonmark").enable("table").render(markdown.render(describe(hostile)))
    assert not any(tag in html for tag in ("<img", "<a ", "<em>", "<code>a"))
    assert "&lt;img src=x&gt; | `a` *b* [c](http://d)" in html


def test_text_stays_text_in_a_spreadsheet(hostile):
    first, second = csv.DictReader(io.StringIO(data.to_csv(data.run_rows(hostile))))
    assert first["arg.x"].startswith("'=1+1")
    assert (first["speedup"], float(second["speedup"])) == ("", pytest.approx(10 / 9))


def test_numbers():
    assert [figure(value) for value in (0.01234, 9.996, 99.96, 12345.6, None)] == [
        "0.0123",
        "10.0",
        "100",
        "12,346",
        "-",
    ]
    assert [scaled(value, "B") for value in (999, 999_900, 1.5e9)] == ["999 B", "1.00 MB", "1.50 GB"]
