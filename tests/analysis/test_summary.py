import pytest
from support import made_up
from support.made_up import block, of_trials, trial
from support.program import codes

from profiler_kit.core.measurement import Block, GpuSample, PhaseEstimate


def alone(*blocks, **settings):
    only = trial(list(blocks))
    only.took_turns = False
    return of_trials([only], **settings)


def test_figures():
    result = alone(block([10.0] * 19 + [30.0]), batch_size=8)
    assert (result.step_ms.median, result.step_ms.mean, result.step_ms.p95) == pytest.approx((10, 11, 11))
    assert result.phase_ms == pytest.approx({"forward": 3, "backward": 6, "update": 1})
    assert (result.samples_per_s, result.findings) == (pytest.approx(800), [])


def test_p95_needs_twenty_steps():
    assert alone(block([10.0] * 19)).step_ms.p95 is None


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (block([1.0] * 5, skipped=[0, 1, 2, 3, 4]), "updates_skipped"),
        (block([1.0] * 5, finite=False), "loss_not_finite"),
        (block([900.0] * 5, compilations=1), "recompiled"),
    ],
)
def test_steps_that_did_other_work_are_not_counted(bad, code):
    result = alone(block([10.0] * 3), bad)
    assert (result.step_ms.mean, result.timed_steps, codes(result)) == (pytest.approx(10), 3, [code])


@pytest.mark.parametrize(
    ("steps", "fields", "threads", "expected"),
    [
        ([100.0] * 9, {"other_cpu_s": 0.5}, 2, ["noisy_machine"]),
        ([100.0] * 9, {"other_cpu_s": 0.5}, 1, []),
        ([100.0 - 4 * index for index in range(9)], {}, 1, ["unsettled"]),
        ([70.0, 100.0, 130.0] * 3, {}, 1, ["unsettled"]),
        ([100.0] * 9, {"gpu": GpuSample(throttle_reasons=["hardware slowdown"])}, 1, ["throttled"]),
        ([100.0] * 9, {"gpu": GpuSample(throttle_reasons=["power cap"])}, 1, []),
    ],
)
def test_findings_about_the_machine(steps, fields, threads, expected):
    assert codes(alone(block(steps, **fields), threads=threads)) == expected


def at_300_watts(seconds):
    return [
        block([100.0] * 10, ended_at=float(at), gpu=GpuSample(power_w=300, energy_j=5e6 + 300 * at))
        for at in range(seconds)
    ]


def test_energy_per_sample_needs_a_long_window_that_no_one_shared():
    assert alone(*at_300_watts(7), device="cuda", batch_size=3).gpu.energy_j_per_sample == pytest.approx(10)
    assert alone(*at_300_watts(3), device="cuda").gpu.energy_j_per_sample is None
    shared = of_trials([trial(at_300_watts(7))], device="cuda").gpu
    assert (shared.energy_j_per_sample, shared.power_w) == (None, None)


@pytest.mark.parametrize(
    ("backward", "ratio", "shown", "warned"), [(6.0, 1.1, 12.0, False), (6.0, 1.8, 12.0, True), (0.0, 1.0, None, True)]
)
def test_an_estimate_divides_the_whole_step_and_says_when_it_is_poor(backward, ratio, shown, warned):
    result = made_up.of_trials([made_up.trial([Block(phase_ms={"step": [20.0] * 3})])])
    estimate = PhaseEstimate(phase_ms={"forward": 3.0, "backward": backward, "update": 1.0}, sum_over_step=ratio)
    result = made_up.changed(result, phase_estimate=estimate)
    assert (result.phase_ms["backward"], codes(result)) == (shown, ["phases_uncertain"] if warned else [])
