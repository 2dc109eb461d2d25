import math

import pytest
from msgspec import structs
from support import made_up

from profiler_kit.analysis.search import conclude, gains_in_turn
from profiler_kit.core.config import Config, script_config
from profiler_kit.core.explanations import Finding
from profiler_kit.core.lines import Line, SampledLines
from profiler_kit.core.result import Script
from profiler_kit.core.search import Setting, Tried, Tuning
from profiler_kit.reports import document, tune_report


def tried(names, speedup=None, **fields):
    return Tried(config=Config(model="toy"), changes={f"arg.{name}": 1 for name in names}, speedup=speedup, **fields)


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"a": 2, "ab": 3, "ax": 3.5, "c": 1.1}, {"a": 2, "b": 1.5, "c": 4 / 3}),
        ({"a": 2}, {"a": 2, "bc": 2}),
        ({"a": 2, "ab": 4.2}, {"a": 2, "bc": 2}),  # The search flattered that one.
        ({"a": 0.9, "b": None}, {"abc": 4}),
    ],
)
def test_what_the_settings_are_worth_multiplies_to_the_gain(others, expected):
    winner = tried("abc", 4.0)
    gains = gains_in_turn(winner, [*(tried(*each) for each in others.items()), winner])
    assert {"".join(name[-1] for name in added): gain for added, gain in gains} == pytest.approx(expected)
    assert math.prod(gain for _, gain in gains) == pytest.approx(4)


def test_what_a_setting_is_worth_agrees_with_the_table_where_the_proof_differs_from_the_search():
    winner = tried("ab", 24.0)  # The search had it at 16.
    gains = gains_in_turn(winner, [tried("a", 8.0, over_leader=0.5), winner])
    assert [gain for _, gain in gains] == pytest.approx([12, 2])


@pytest.mark.parametrize(
    ("expected", "said"), [(2.7, ", but time ran out before workers=4 was tried. Give it --time 4m"), (0.01, "")]
)
def test_the_headline_says_when_time_ran_out_before_a_promising_setting(expected, said):
    settings = [Setting(name="workers", value=4, expected=expected)]
    tuning = Tuning(time_s=90, spent_s=100, stage="done", settings=settings)
    run = made_up.run(made_up.result(made_up.around(10)))
    assert tune_report.headline(run, tuning) == f"Nothing was shown to be faster{said}"


@pytest.mark.parametrize(("speedup", "is_named"), [(1.07, True), (1.03, False)])
def test_the_headline_asks_for_more_time_where_a_setting_looked_promising(speedup, is_named):
    tuning = Tuning(time_s=90, stage="done", settings=[Setting(name="workers", value=4, expected=0, speedup=speedup)])
    said = tune_report.headline(made_up.run(made_up.result(made_up.around(10))), tuning)
    assert said.endswith("while workers=4 looked promising. Give it --time 3m") == is_named


@pytest.mark.parametrize(
    ("config", "changes", "said"),
    [
        (
            structs.replace(script_config("train.py"), script="file"),
            {"gc_collect": "off", "threads": 1},
            "watch --gc-collect off --threads 1 train.py",
        ),
        (Config(model="toy"), {"precision": "bf16", "threads": 1}, "The code for bf16 comes with the finished run"),
    ],
)
def test_a_leader_that_had_no_trial_of_its_own_is_handed_over_whole(config, changes, said):
    leader = Tried(config=config.with_settings(changes), changes=changes, outcome="kept")
    baseline = structs.replace(made_up.result(made_up.around(10)), config=config, recipe=["the baseline's"])
    run = structs.replace(made_up.run(baseline), search=[leader], script=Script(arguments=[]))
    tuning = Tuning(time_s=90, leader=changes)
    assert said in repr(tune_report.answer(structs.replace(run, tuning=tuning), tuning))


def test_an_outcome_stands_beside_the_figure_that_it_follows_from():
    def rounds(ratio):
        return dict.fromkeys(range(10), math.log(ratio))

    search = [tried("a", rounds=rounds(1.5)), tried("b", rounds=rounds(1.2)), tried("ab", rounds=rounds(1.515))]
    tuning = Tuning(time_s=1, leader=search[0].changes, stage="done")
    conclude(tuning, [tried("", rounds=rounds(1)), *search])
    search[0].speedup = 1.1  # As fresh rounds might have it.
    run = structs.replace(made_up.run(*(made_up.result(made_up.around(ms)) for ms in (11, 10))), search=search)
    table = tune_report.table(structs.replace(run, tuning=tuning))
    assert table.columns[2] == "Speed against the winner"
    assert [row[2:4] for row in table.rows] == [["-", "kept"], ["~0.80x", "slower"], ["~1.01x", "no gain"]]
    assert [row[0] for row in table.rows] == ["a=1", "b=1, without a=1", "a=1 b=1"]


def test_settings_that_gained_only_together_are_said_to():
    search = [tried("a", 2.0), tried("abc", 4.0, outcome="kept")]
    run = structs.replace(made_up.run(*(made_up.result(made_up.around(ms)) for ms in (40, 10))), search=search)
    run.tuning = Tuning(time_s=1, leader=search[1].changes, stage="done")
    rows = dict(tune_report.answer(run, run.tuning)[1].rows)
    assert rows["Each is worth"] == "a=1 ~2.00x, then b=1 and c=1 together ~2.00x"


@pytest.mark.parametrize(("speedup", "advises"), [(0.94, False), (None, True)])
def test_the_answer_ends_with_the_line_that_is_left_and_advises_no_workers_that_it_tried(speedup, advises):
    line = Line(file="data.py", line=13, function="load", phase="data", ms_per_step=6, share=0.6)
    findings = [Finding("input_bound", "Give it num_workers=2.")]
    run = made_up.run(made_up.result(made_up.around(10)))
    run.results[0] = structs.replace(run.results[0], lines=[line], findings=findings)
    settings = [Setting(name="workers", value=2, expected=1, outcome="no_gain", speedup=speedup)]
    answer = tune_report.answer(run, Tuning(time_s=90, stage="done", settings=settings))
    assert "data.py:13" in repr(document.up_to(document.ALWAYS, answer))
    assert ("num_workers=2" in repr(answer)) == advises


def test_the_answer_says_when_the_steps_were_too_short_to_name_a_line():
    run = made_up.run(made_up.result(made_up.around(10)))
    run.results[0] = structs.replace(run.results[0], sampled=SampledLines(steps=60, samples=7, lines=[]))
    assert "too soon to name their slowest lines" in repr(tune_report.answer(run, Tuning(time_s=90, stage="done")))
