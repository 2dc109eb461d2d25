"""MFU, time against memory, and growing memory, from made-up figures."""

import pytest
from msgspec import structs
from support import made_up

from profiler_kit.analysis.findings.growth import growth_per_step
from profiler_kit.core.facts import from_applied
from profiler_kit.core.measurement import LiveMemory
from profiler_kit.core.memory import TensorMemory
from profiler_kit.core.peaks import Rates
from profiler_kit.measure.schedule import peaks
from profiler_kit.measure.schedule.peaks import add_peak

HALF_AN_A100 = 156e12 * 0.010


def in_float32(**shares):
    return {"flop_shares": {"float32": shares}, "cudnn.allow_tf32": True, "layouts": {"channels_first": 1}}


VIT = in_float32(products=0.99, convolutions=0.01)
CUDNN_IN_FULL = {"cudnn.allow_tf32": False, "matmul_precision": "high"}
FLOAT32_HEAD = {"flop_shares": {"float32": {"products": 0.2}, "bfloat16": {"products": 0.8}}}


@pytest.mark.parametrize(
    ("card", "applied", "ranks", "precision", "mfu"),
    [
        ("NVIDIA A100-SXM4-80GB", {"dtypes": {"bfloat16": 9, "float32": 1}}, 1, "bf16", 0.5),
        ("NVIDIA A100-SXM4-80GB", {"dtypes": {"bfloat16": 9}}, 4, "bf16", 0.125),
        ("NVIDIA H200", {"dtypes": {"float32": 9}, "matmul_precision": "high"}, 1, "tf32", 156 / 494.7),
        ("NVIDIA H200", in_float32(convolutions=1.0), 1, "tf32", 156 / 494.7),
        ("NVIDIA H200", in_float32(recurrent=1.0), 1, "tf32", 156 / 494.7),
        ("NVIDIA H200", in_float32(convolutions=1.0) | CUDNN_IN_FULL, 4, "fp32", 39 / 67),
        ("NVIDIA H200", VIT, 4, "fp32 and tf32", 39 * (0.99 / 67 + 0.01 / 494.7)),
        ("NVIDIA H200", VIT | {"cards": 4}, 1, "fp32 and tf32", 39 * (0.99 / 67 + 0.01 / 494.7)),
        ("NVIDIA H200", VIT | {"matmul_precision": "high"}, 1, "tf32", 156 / 494.7),
        ("NVIDIA H200", FLOAT32_HEAD, 1, "bf16 and fp32", 156 * (0.8 / 989.4 + 0.2 / 67)),
        ("NVIDIA H200", {"cudnn.allow_tf32": True}, 4, "fp32", 39 / 67),
        ("Tesla T4", {"matmul_precision": "high"}, 1, "fp32", None),
    ],
)
def test_mfu_is_of_the_precision_that_ran_on_all_the_cards(card, applied, ranks, precision, mfu):
    measured = made_up.measurement([made_up.trial([made_up.block([10.0] * 3)])], device="cuda", ranks=ranks)
    measured = structs.replace(measured, device_name=card, facts=from_applied(applied), flops_per_step=HALF_AN_A100)
    add_peak(measured, {}, None)
    (result,), _ = made_up.results_of([measured], cores=2)
    assert (result.peak.precision, result.mfu) == (precision, pytest.approx(mfu))
    assert ("mfu_above_peak" in [each.code for each in result.findings]) == (mfu is None)


def test_a_measured_peak_of_two_precisions_is_weighed_and_the_roofline_takes_the_faster(monkeypatch):
    rates = {"fp32": Rates(100e12, 100e12, 1e12), "bf16": Rates(800e12, 800e12, 1e12)}
    monkeypatch.setattr(peaks, "_measure", lambda _, request, *__: rates[request.precision])
    measured = made_up.measurement([made_up.trial([made_up.block([10.0] * 3)])], device="cuda")
    measured = structs.replace(
        measured, device_name="New card", facts=from_applied(FLOAT32_HEAD), flops_per_step=HALF_AN_A100
    )
    add_peak(measured, {}, None)
    assert (measured.peak.source, measured.peak.flops_per_s) == ("measured", pytest.approx(1e12 / 0.003))
    assert (measured.peak.fastest().precision, measured.peak.fastest().flops_per_s) == ("bf16", 800e12)


def test_a_config_is_unbeaten_unless_another_is_no_worse_in_both():
    def config(ms, size, index):
        memory = TensorMemory(peak_bytes=size, parameters_bytes=1, gradients_bytes=1, optimizer_bytes=0)
        return made_up.changed(made_up.result(made_up.around(ms), args={"n": index}), tensor_memory=memory)

    def unbeaten(*pairs):
        run = made_up.run(*(config(*pair, index) for index, pair in enumerate(pairs)))
        return [each.pareto_optimal for each in run.results]

    assert unbeaten((10, 100), (13, 40), (14, 60), (8, 101)) == [False, True, False, True]
    assert unbeaten((10, 100), (8, 102)) == [None, None]


@pytest.mark.parametrize(
    ("level", "rate"),
    [
        (lambda step: 5000 * step, 5000),
        (lambda step: 5000 * step + 10**8 * (step > 700), 5000),
        (lambda step: 5000 * min(step, 600), None),
        (lambda step: 5000 * (step % 100), None),
        (lambda step: 10**6, None),
    ],
    ids=["steady", "steady with a jump", "warming up", "emptied each epoch", "flat"],
)
def test_growth_must_be_steady_to_the_end(level, rate):
    assert growth_per_step([LiveMemory(step, level(step)) for step in range(10, 1000, 10)]) == rate
