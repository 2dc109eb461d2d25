"""What `profkit doctor --verify` checks only on a card."""

import pytest

import profiler_kit
from profiler_kit.measure.commands.verify import Verifier
from profiler_kit.measure.schedule.trials import Trials


@pytest.fixture
def check(shared_launcher, tmp_path):
    checks = Verifier(profiler_kit.run, profiler_kit.watch, profiler_kit.memory, str(tmp_path), "cuda", False).checks()
    return lambda name: list(checks[name]())


@pytest.mark.parametrize("name", ["a script's trial", "a CUDA graph", "a memory prediction"])
def test_the_card_gives_the_known_answers(check, name):
    figures = check(name)
    assert figures[-1].status == "ok" and all(each.status != "miss" for each in figures), figures


def test_it_misses_where_a_scripts_turn_starts_on_a_drained_card_and_drops_no_step(check, monkeypatch):
    turn = Trials._turn
    monkeypatch.setattr(Trials, "_turn", lambda trials, live, steps, lead_steps: turn(trials, live, steps, 0))
    overlap = check("a script's trial")[-1]
    assert (overlap.name, overlap.status) == ("host and device overlap", "miss")
    assert float(overlap.measured.removesuffix(" ms")) > 240
