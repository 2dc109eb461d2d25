"""`--flush-denormal`, in real workers."""

from pathlib import Path

import pytest
from support.program import KERAS_TOYS, PADDLE_TOYS, codes


@pytest.mark.parametrize(("mode", "surviving", "state"), [("on", "0", True), ("off", "1", False), (None, "1", False)])
def test_it_reaches_every_thread_and_the_results_environment(measure, tmp_path, mode, surviving, state):
    (result,) = measure(":denormal", flush_denormal=mode, threads=2, arg={"file": str(tmp_path / "kept")}).results
    assert (set(Path("kept").read_text().split()), result.environment["flush_denormal"]) == ({surviving}, state)
    assert ("setting_had_no_effect" in codes(result), len(result.recipe)) == (False, 1 if mode else 0)


@pytest.mark.parametrize(("model", "sound"), [(":convnet", True), (":denormal", False)])
def test_it_is_an_axis_and_is_checked_against_not_flushing(measure, model, sound):
    off, on = measure(model, flush_denormal="OFF, on", threads=2).results
    assert (on.label.split()[-1], off.numerics, on.numerics.ok) == ("flush_denormal=on", None, sound)


def test_a_model_that_overrides_it_is_not_reported_as_measured(measure):
    (result,) = measure(":denormal", flush_denormal="on", threads=2, arg={"own_mode": False}).results
    said = [finding.message for finding in result.findings if finding.code == "setting_had_no_effect"]
    assert said == ["--flush-denormal on was asked for, but denormal numbers are flushed in some threads."]


@pytest.mark.parametrize(
    ("framework", "toys", "own_state", "status"),
    [
        ("keras-torch", KERAS_TOYS, False, "ok"),
        ("tensorflow", KERAS_TOYS, True, "unsupported"),
        ("paddle", PADDLE_TOYS, False, "unsupported"),
    ],
)
def test_every_framework_gives_its_state_and_one_without_a_switch_refuses(measure, framework, toys, own_state, status):
    (left_alone,), (asked,) = (
        measure(f"{toys}:convnet", framework=framework, flush_denormal=mode).results for mode in (None, "on")
    )
    assert (left_alone.environment["flush_denormal"], asked.status) == (own_state, status)
    assert asked.environment.get("flush_denormal") == (True if status == "ok" else None)
