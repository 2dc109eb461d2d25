"""How many steps a script's trials take in a turn."""

from types import SimpleNamespace

import pytest

from profiler_kit.measure.schedule import script_turns


@pytest.mark.parametrize(
    ("paces", "expected"), [((150, 8), 20), ((20, 4), 60), ((3000, 10), 1), ((150, 140), 1), ((10, 11), 10)]
)
def test_a_far_faster_config_is_not_timed_on_cold_first_steps_alone(paces, expected):
    live = [SimpleNamespace(job=SimpleNamespace(on_gpu=False), step_ms=ms) for ms in paces]
    assert script_turns._turn_steps(live, 60) == expected
