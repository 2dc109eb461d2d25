"""Real workers, taking turns."""

from collections import Counter, namedtuple
from itertools import groupby, pairwise
from pathlib import Path

import pytest
from support.program import codes

from profiler_kit import ProfkitError, load_run
from profiler_kit.measure.schedule import batch_search, turns

Call = namedtuple("Call", "pid side started ended profiled")


def test_fresh_processes_take_turns_and_are_profiled_only_afterwards(measure):
    diary = Path("diary").absolute()
    run = measure(":diary", arg={"file": str(diary), "side": [0, 1]}, rounds=2, steps=9, warmup=0, trace=True)
    calls = [Call(*map(float, line.split())) for line in diary.read_text().splitlines()]
    assert len({call.pid for call in calls}) == 4
    assert all(earlier.ended <= later.started for earlier, later in pairwise(calls))
    assert len(list(groupby(call.pid for call in calls))) >= 12
    for pid in {call.pid for call in calls}:
        # The first step, then three turns of a dropped step and three timed ones.
        assert [call.profiled for call in calls if call.pid == pid][:13] == [0] * 13
    assert any(call.profiled for call in calls)
    assert [result.timed_steps for result in run.results] == [18, 18]
    assert load_run() == run


def test_a_real_difference_gets_its_verdict(measure):
    run = measure(":sleeper", arg={"forward_ms": [20, 5, 80]}, rounds=None, steps=None, time=0.3)
    baseline, quick, slow = run.results
    assert (baseline.comparison, quick.comparison.verdict, slow.comparison.verdict) == (None, "faster", "slower")
    assert (quick.comparison.rounds, run.best[0].best) == (5, 1)
    assert any("over the --time" in note for note in run.notes)


def test_a_config_alone_takes_one_round_with_automatic_counts(measure):
    (result,) = measure(":convnet", rounds=None, steps=None, warmup=None, time=0.3).results
    (trial,) = result.trials
    assert trial.warm_up.steps > 1 and result.timed_steps >= 3
    assert sum(result.phase_ms.values()) == pytest.approx(result.step_ms.median)


def test_a_config_whose_rival_runs_out_of_memory_gets_all_the_time(measure):
    left, _ = measure(":faulty", arg={"fault": ["none", "memory"]}, rounds=None, steps=None, time=1).results
    assert sum(block.wall_s for block in left.trials[0].blocks) >= 1


def test_fast_but_wrong_is_never_recommended(measure):
    run = measure(":wrong_in_channels_last", memory_format="nchw,nhwc", rounds=5)
    wrong = run.results[1]
    assert (wrong.comparison.speedup > 1, wrong.numerics.ok, codes(wrong)[0]) == (True, False, "numerics_differ")
    assert run.best[0].best == 0


@pytest.mark.parametrize(
    ("model", "options", "baselines"),
    [
        (["unet", "gpt"], {}, [None, 0]),
        (["unet", "gpt"], {"precision": "fp32,bf16"}, [None, 0, None, 2]),
    ],
)
def test_each_model_has_its_own_baseline_unless_only_models_vary(measure, model, options, baselines):
    assert [result.baseline for result in measure(model, dry_run=True, **options).results] == baselines


def test_another_baseline(measure):
    run = measure("unet", precision="fp32,bf16", batch_size="reference", baseline="precision=BF16", dry_run=True)
    assert [(r.config.precision, r.config.batch_size) for r in run.results] == [("bf16", 32), ("fp32", 32)]
    with pytest.raises(ProfkitError, match="matches no config"):
        measure("unet", precision="fp32,bf16", baseline="precision=fp16")


@pytest.mark.parametrize("members", [2, 3, 5])
def test_everyone_takes_every_place_equally_often(members):
    places = Counter(pair for cycle in range(2 * members) for pair in enumerate(turns.order(range(members), cycle)))
    assert (len(places), set(places.values())) == (members**2, {2})


def test_environment_and_threads_reach_the_worker(measure):
    Path("own.py").write_text(
        "import os, torch\ndef build():\n    return torch.nn.Linear(2, int(os.environ['OUTPUTS']), bias=False)"
    )
    peaks = {"peak_flops": "1T", "peak_bandwidth": "1T"}  # Each would take a spawned worker of its own.
    run = measure("own.py:build", input_shape=2, env="OUTPUTS=3", threads="1,2", spawn=True, steps=1, **peaks)
    assert [(result.parameters, result.applied["threads"]) for result in run.results] == [(6, 1), (6, 2)]


@pytest.fixture
def worker_mb(measure):
    """What a worker takes with next to nothing in it."""
    return measure(":hungry").results[0].peak_memory_bytes // 1_000_000


def test_configs_that_do_not_all_fit_sit_in_pairs(measure, worker_mb):
    run = measure(":hungry", arg={"megabytes": [0, 1, 2]}, memory_limit=f"{2.5 * worker_mb}MB", rounds=2)
    assert [len(result.trials) for result in run.results] == [4, 2, 2]
    assert all(trial.took_turns for result in run.results for trial in result.trials)
    assert [result.comparison.rounds for result in run.results[1:]] == [2, 2]
    assert "cannot hold all configs" in run.notes[0]


def test_two_that_do_not_fit_go_back_to_back_and_only_a_lone_failure_is_out_of_memory(measure, worker_mb):
    run = measure(":hungry", arg={"megabytes": [0, 1, worker_mb]}, memory_limit=f"{1.5 * worker_mb}MB", rounds=2)
    assert [result.status for result in run.results] == ["ok", "ok", "out_of_memory"]
    apart = run.results[1]
    assert ("back_to_back" in codes(apart), apart.comparison.rounds, apart.trials[0].took_turns) == (True, 2, False)


def test_the_largest_batch_on_a_cpu_needs_a_limit(measure, worker_mb):
    with pytest.raises(ProfkitError, match="--memory-limit"):
        measure(":hungry", batch_size="max")
    limit = (worker_mb + 550) / batch_search.MARGIN
    (result,) = measure(":hungry", arg={"per_sample": 100}, batch_size="max", memory_limit=f"{limit}MB").results
    assert (result.status, result.config.batch_size) == ("ok", 5)
