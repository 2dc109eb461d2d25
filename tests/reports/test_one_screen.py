"""The terminal prints one screen, and never leaves out a warning to make it fit."""

import logging
import re
import sys

import pytest
from msgspec import structs
from support import made_up
from support.program import ROOT
from support.stored import FORMAT_1, LATER, LATER_NAMES, NAMES, copy_runs

from profiler_kit import load_run
from profiler_kit.cli import console
from profiler_kit.core.explanations import Finding
from profiler_kit.core.facts import Place
from profiler_kit.core.lines import Line, SampledLines
from profiler_kit.core.measurement import GC_COLLECT, Block, TimedCalls
from profiler_kit.core.wall_time import EXPLICIT_COLLECTIONS, Forecast, RareCost, WallTime
from profiler_kit.measure.request import scripts
from profiler_kit.measure.request.study import ScriptCall
from profiler_kit.reports import findings, runs, terminal
from profiler_kit.reports.document import ALWAYS, VERBOSE, Items, Paragraph

COMMANDS = [
    *(f"show {name}" for name in (*NAMES, *LATER_NAMES)),
    "compare comparison ranks",
    "compare watched torchrun",
    *(f"analyze {name}" for name in ("one", "watched", "ranks", "script")),
    "analyze one --against watched",
]


def words(text):
    return " ".join(text.split())


def screen(run):
    return words(terminal.render(terminal.one_screen(runs.describe(run))))


@pytest.mark.parametrize("command", COMMANDS)
def test_it_fits_and_verbose_has_the_rest(cli, command):
    copy_runs(LATER if command.split()[1] in LATER_NAMES else FORMAT_1)
    short, whole = cli(*command.split()), cli(*command.split(), "--verbose")
    lines = short.out.splitlines()
    assert short.code == 0 and len(lines) <= terminal.SCREEN
    assert max(len(line) for line in lines if "worker.log" not in line) <= 80
    assert ("--verbose" in short.err, "--verbose" in whole.err) == (short.out != whole.out, False)
    assert set(re.findall(r"\d[\d.,]*\d", short.out)) <= set(re.findall(r"\d[\d.,]*\d", whole.out))


def test_details_are_added_in_turn_while_there_is_room():
    def shown(always):
        rows = [("", f"level {level}") for level in (1, 2, VERBOSE)]
        parts = [Items([("", "warning")] * always + rows, detail=[ALWAYS] * always + [1, 2, VERBOSE])]
        text = terminal.render(terminal.one_screen([*parts, Paragraph("verbose", detail=VERBOSE)]))
        assert text.count("warning") == always and "verbose" not in text
        return re.findall(r"level (\d)", text)

    assert [shown(terminal.SCREEN + more) for more in (-9, -1, 0, 9)] == [["1", "2"], ["1"], [], []]


def test_a_full_screen_still_has_every_warning():
    manual = (ROOT / "docs/findings.md").read_text().partition("## The config may not do what you think")[2]
    codes = re.findall(r"^\| `(\w+)` \|", manual, re.MULTILINE)
    assert len(codes) > 15 and set(codes).isdisjoint(findings.ADVICE)
    run = made_up.run(*(made_up.result(made_up.around(10, 0.2), batch_size=size) for size in (1, 2, 3)))
    run.results[1] = structs.replace(run.results[1], findings=[Finding(code, f"Mind {code}.") for code in codes])
    said = screen(run)
    assert [code for code in codes if not re.search(rf"{code} \([^)]*#2", said)] == []
    assert said.count("Mind ") >= len(codes) - 1  # For `unsettled`, the first config's message stands.
    assert "The speed-up is for each sample" in said and "Loading data is not timed" in said
    assert "Samples/s" not in said


def test_a_full_screen_still_has_the_slowest_line():
    run = made_up.run(made_up.result(made_up.around(10)))
    slowest = Line(file="train.py", line=7, function="main", phase="backward", ms_per_step=3, share=0.3)
    run.results[0], run.notes = structs.replace(run.results[0], lines=[slowest]), ["Mind this."] * terminal.SCREEN
    assert "train.py:7" in screen(run)


@pytest.mark.parametrize("command", ["torchrun --nproc-per-node 2 train.py", "make all", "train.py pretrain.py"])
def test_a_watched_command_is_its_own_title(command):
    config = scripts.config_of(ScriptCall(command.split()[0], command.split()[1:]), {})
    run = made_up.run(made_up.result(made_up.around(10), model=config.model, args=config.args))
    assert screen(run).startswith(f"{command}: ")


@pytest.mark.parametrize(("steps", "is_said"), [(1000, True), (312_500_000, False)])
def test_an_endless_sampler_has_no_epoch(steps, is_said):
    wall = WallTime(total=1, startup=0, steps=1, validation=0, checkpoints=0, profiling=0, other=0)
    forecast = Forecast(epoch_steps=steps, epoch_s=steps / 100)
    result = structs.replace(made_up.result(made_up.around(10)), wall_s=wall, forecast=forecast)
    assert ("for an epoch" in screen(made_up.run(result))) == is_said


def test_a_costly_call_is_said_once():
    place = Place("train.py", 7)
    block = Block(phase_ms={"forward": [1.0] * 9, "other": [9.0] * 9}, wall_s=0.09)
    block.calls = [TimedCalls(GC_COLLECT, place, 9, 81.0)]
    line = Line(file="train.py", line=7, function="main", phase="other", ms_per_step=9, share=0.9, samples=99)
    result = made_up.changed(
        made_up.of_trials([made_up.trial([block])], script="file"),
        sampled=SampledLines(steps=9, samples=110, lines=[line], folder=""),
        wall_s=WallTime(total=1, startup=0, steps=1, validation=0, checkpoints=0, profiling=0, other=0),
        rare_costs=[RareCost(EXPLICIT_COLLECTIONS, 9, 0.9, 0.9)],
    )
    said = screen(made_up.run(result))
    assert "gc_in_loop" in said and "Slowest lines" in said
    assert "large_remainder" not in said and "Rare costs" not in said


def test_how_to_narrow_several_wide_intervals_is_said_once():
    rounds = [[10] * 5, [8, 12, 9, 11, 10], [7, 13, 9, 11, 9.5], [13, 7, 12, 9, 11]]
    run = made_up.run(*(made_up.result(ms, args={"x": at}) for at, ms in enumerate(rounds)))
    said, whole = screen(run), terminal.render(runs.describe(run))
    assert (said.count("unclear"), said.count("--rounds"), whole.count("--rounds")) == (3, 1, 3)
    assert "- #3: No difference" in said or "- #3: The rounds disagree" in said


def test_a_step_that_waits_for_data_gets_no_table_of_operators(cli):
    copy_runs()
    said = cli("show", "watched").out
    assert said.startswith("train.py --epochs 4: ") and "69% of it waiting for data" in said
    assert "aten::" not in said and "layers" not in said and "aten::" in cli("show", "watched", "-v").out


def test_a_step_that_the_model_takes_gets_its_layers_and_no_tensors(cli):
    copy_runs(LATER)
    said = cli("show", "tensors").out
    assert "Slowest layers" in said and "a traced step took 3.66x" in said and "At the peak" not in said


def test_only_images_have_a_layout():
    copy_runs()
    run = load_run("watched")
    for shape, named in (([4, 3, 8, 8], True), ([4, 128], False)):
        run.results[0] = structs.replace(run.results[0], input_shapes=[shape])
        assert ("channels_first" in screen(run)) == named


def test_the_results_replace_the_progress_since_the_last_warning(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    console.show_progress()
    log = logging.getLogger("profiler_kit")
    log.info("Before the warning.")
    log.warning("This stays.")
    log.info("One row.")
    log.info("Two rows " * 12)
    console.erase_progress()
    console.erase_progress()
    assert re.findall(r"\x1b\[(\d+)F", capsys.readouterr().err) == ["3"]
