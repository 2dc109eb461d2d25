import math

import pytest
from msgspec import structs
from support import made_up

from profiler_kit.analysis.search import conclude, gains_in_turn
from profiler_kit.core.config import Config
from profiler_kit.core.search import Tried, Tuning
from profiler_kit.reports import tune_report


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
