from pathlib import Path

import pytest
from support.program import codes
from support.traces import explain, host, launched, write

from profiler_kit import ProfkitError, analyze

A100 = {"deviceProperties": [{"id": 0, "name": "NVIDIA A100-SXM4-80GB"}]}


def call(name, shapes, at, us, kernel="gemm", dtype="c10::BFloat16"):
    inputs = {"Input Dims": shapes, "Input type": [dtype] * len(shapes)}
    return [host(f"aten::{name}", at, 10, **inputs), *launched(kernel, at + 1, at + 20, us)]


def test_each_row_is_held_against_the_peak_that_binds_it_and_the_most_to_win_comes_first():
    product, sum_ = (
        call("mm", [[4096, 4096]] * 2, 0, 500),
        call("add", [[1 << 24], [1 << 24]], 1000, 300, "elementwise"),
    )
    found = explain([*product, *sum_, host("my::own", 2000, 10), *launched("own", 2001, 2020, 200)], **A100).roofline
    assert [(row.name, row.bound, row.floor_ms) for row in found.operators] == [
        ("aten::add", "memory", pytest.approx(3 * 2 * 2**24 / 2039e6, rel=1e-4)),
        ("aten::mm", "compute", pytest.approx(2 * 4096**3 / 312e9, rel=1e-4)),
    ]
    assert (found.coverage, found.peak.flops_per_s, found.peak.source) == (0.8, 312e12, "datasheet")


@pytest.mark.parametrize(
    ("kernel", "us", "precision"), [("sgemm", 9000, "fp32"), ("gemm_tf32", 9000, "tf32"), ("sgemm", 1500, "tf32")]
)
def test_a_float32_product_is_held_against_the_arithmetic_that_it_used(kernel, us, precision):
    (row,) = explain(call("mm", [[4096, 4096]] * 2, 0, us, kernel, "float"), **A100).roofline.operators
    assert row.precision == precision and row.floor_ms < row.time_ms


@pytest.mark.parametrize("name", ["NVIDIA H100 NVL", "NVIDIA A10G", "NVIDIA A100-SXM4-80GB MIG 1g.10gb"])
def test_an_unknown_card_borrows_no_peak_and_takes_the_given_one(name):
    path = write(call("mm", [[100, 100]] * 2, 0, 50), deviceProperties=[{"id": 0, "name": name}])
    found = analyze(path).traces[0].roofline
    assert (found.peak, found.operators[0].floor_ms, found.operators[0].flops) == (None, None, 2_000_000)
    for flops, bandwidth in (("1T", "900G"), ("1 TFLOP/s", "900 GB/s"), ("1tflops", "0.9TBps"), (1e12, "9e11")):
        found = analyze(path, peak_flops=flops, peak_bandwidth=bandwidth).traces[0].roofline
        assert (found.operators[0].floor_ms, found.peak.bytes_per_s) == (0.002, 9e11)


@pytest.mark.parametrize(("flops", "bandwidth", "said"), [("312", "2T", "Give its unit"), ("1T", None, "takes both")])
def test_a_peak_that_cannot_be_meant_is_refused(flops, bandwidth, said):
    with pytest.raises(ProfkitError, match=said):
        analyze(write(call("mm", [[8, 8]] * 2, 0, 5)), peak_flops=flops, peak_bandwidth=bandwidth)


@pytest.mark.parametrize("shapes", [[[8, 8]], [[8, "x"], [8, 8]], [[-8, 8], [8, 8]], [[10**30, 8], [8, 8]], "text"])
def test_inputs_that_make_no_sense_give_no_row(shapes):
    assert explain(call("mm", shapes, 0, 5), **A100).roofline.operators == []


@pytest.mark.parametrize(("words", "said"), [(50257, ["misaligned_dimensions"]), (50304, [])])
def test_a_length_that_misses_the_tensor_cores_is_named(words, said):
    found = explain(call("mm", [[1024, 768], [768, words]], 0, 2000), **A100)
    assert codes(found) == said and all("pad it to 50,304" in each.message for each in found.findings)


def test_many_passes_over_memory_suggest_compiling():
    events = [*call("mm", [[64, 64]] * 2, 0, 100), *call("gelu", [[1 << 20]], 100, 100, "elementwise")]
    assert "unfused_operators" in codes(explain(events, **A100))


def test_the_report_draws_it(page, cli):
    write([*call("mm", [[4096, 4096]] * 2, 0, 500), *call("add", [[1 << 24]] * 2, 1000, 300)], **A100)
    assert cli("analyze", "trace.json", "--output", "report.html").code == 0
    page.goto(Path("report.html").absolute().as_uri())
    product, sum_ = (page.locator(f'u[data-bound="{bound}"]').bounding_box() for bound in ("compute", "memory"))
    assert product["x"] > sum_["x"] and product["y"] < sum_["y"]


@pytest.mark.slow
def test_a_real_traces_flops_are_those_that_the_operators_did():
    import torch
    from torch import nn
    from torch.nn import functional as F

    from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts

    layers = [nn.Conv2d(4, 8, 3, 2, 2, dilation=2, groups=2), nn.ConvTranspose2d(8, 6, 3, 2, 1, 1, groups=2)]
    model = nn.Sequential(*layers, nn.Flatten(2), nn.Conv1d(6, 4, 5), nn.Linear(140, 16, bias=False))

    def counted(causal):
        def step():
            x = model(torch.ones(2, 4, 11, 11)).unsqueeze(1)
            F.scaled_dot_product_attention(x, x, x, is_causal=causal).sum().backward()

        with torch.profiler.profile(record_shapes=True) as profiler:
            step()
        profiler.export_chrome_trace(f"{causal}.json")
        with OperatorCounts() as counts:
            step()
        rows = analyze(f"{causal}.json").traces[0].roofline.operators
        kinds = ("conv", "mm", "attention")
        return counts.flops, [sum(row.flops * row.calls for row in rows if kind in row.name) for kind in kinds]

    (truth, whole), (_, causal) = counted(False), counted(True)
    assert sum(whole) == truth and causal == [*whole[:2], whole[2] // 2]
