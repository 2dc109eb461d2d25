import random

import pytest
from support import made_up

from profiler_kit import history
from profiler_kit.analysis.shifts import find_shifts
from profiler_kit.core.listing import HistoryPoint
from profiler_kit.core.measurement import Code
from profiler_kit.storage import store


def sightings(times, **fields):
    return [
        HistoryPoint(series="s", run_id=str(at), created_utc="", step_ms=ms, commit=f"c{at}", **fields)
        for at, ms in enumerate(times)
    ]


def test_a_shift_is_placed_between_its_commits():
    up, down = find_shifts(sightings([100, 101, 99, 100, 130, 131, 129, 90, 91, 90]))
    assert (up.from_commit, up.to_commit, round(up.before_ms), round(up.after_ms), down.index) == (
        "c3",
        "c4",
        100,
        130,
        7,
    )


@pytest.mark.parametrize(
    "times", [[100, 101, 99, 100, 180, 100, 101], [100, 101, 99, 100, 101, 180], [100] * 4 + [103] * 4]
)
def test_a_stray_run_or_a_small_change_is_no_shift(times):
    assert find_shifts(sightings(times)) == []


def test_runs_on_a_busy_machine_do_not_count():
    assert find_shifts(sightings([100, 101, 99, 100]) + sightings([150, 151, 150], noisy=True)) == []


@pytest.mark.parametrize("runs", [6, 20, 100])
def test_noise_seldom_makes_a_shift(runs):
    rng = random.Random(runs)
    found = [find_shifts(sightings([rng.lognormvariate(4, 0.08) for _ in range(runs)])) for _ in range(500)]
    assert sum(map(bool, found)) / len(found) <= 0.05


def test_a_shift_of_three_times_the_noise_is_found():
    rng = random.Random(0)
    found = [
        find_shifts(sightings([rng.lognormvariate(4 + 0.15 * (at >= 10), 0.05) for at in range(20)]))
        for _ in range(200)
    ]
    assert sum(any(abs(shift.index - 10) <= 1 for shift in shifts) for shifts in found) / len(found) >= 0.75


def test_history_keeps_to_one_config_on_like_hardware(cli, tmp_path):
    runs = [(10, "A CPU", 4), (10.1, "A CPU", 4), (50, "Another", 4), (70, "A CPU", 8), (9.9, "A CPU", 4)]
    for day, (ms, cpu, size) in enumerate([*runs, (15, "A CPU", 4), (15.1, "A CPU", 4), (15, "A CPU", 4)], 1):
        code = Code(git_commit=str(day) * 40, git_clean=True)
        run = made_up.run(
            made_up.changed(made_up.result([ms], batch_size=size), code=code), id=f"2026010{day}-000000-aaaa", cpu=cpu
        )
        run.created_utc, run.folder = f"2026-01-0{day}T00:00:00+00:00", str(tmp_path / "profkit-runs" / run.id)
        store.folder_of(run).mkdir(parents=True)
        store.save(run)
    assert [round(each.step_ms) for each in history().sightings] == [10, 10, 10, 15, 15, 15]
    assert "55555555..66666666" in cli("history").out
    assert "<polyline" in cli("history", "--format", "html").out
