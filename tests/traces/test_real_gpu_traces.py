"""Public GPU traces against an independent reader's figures. PROFKIT_REAL_TRACES names their folder."""

import json
import os
from pathlib import Path

import pytest
from support.program import codes

from profiler_kit import analyze
from profiler_kit.reports import terminal, trace_report

FOLDER = os.environ.get("PROFKIT_REAL_TRACES")
EXPECTED = json.loads(Path(FOLDER, "expected.json").read_text()) if FOLDER else {}

pytestmark = pytest.mark.skipif(not FOLDER, reason="PROFKIT_REAL_TRACES names no folder of traces")


def microseconds(gpu):
    times = (gpu.kernel_ms, gpu.busy_ms, gpu.span_ms) if gpu else (0, 0, 0)
    return [gpu.kernel_count if gpu else 0, *(1000 * ms for ms in times)]


def wanted(figures):
    names = ("kernel_events", "kernel_sum_us", "gpu_busy_us", "gpu_span_us")
    return pytest.approx([figures[name] or 0 for name in names], abs=0.5)


@pytest.mark.parametrize("name", EXPECTED)
def test_matches_the_expected_figures(name):
    analysis, expected = analyze(Path(FOLDER, name)), EXPECTED[name]
    (found,) = analysis.traces
    assert (found.dropped_events, found.repaired_events) == (0, 0)
    assert max(map(len, terminal.render(trace_report.describe(analysis, 8)).splitlines())) <= 80
    if "planes" in expected:
        used = [figures for figures in expected["gpu"].values() if figures["stream_events"]]
        assert [microseconds(gpu) for gpu in found.devices] == list(map(wanted, used))
        assert found.kernels[0].name == used[-1]["top_kernel"]
        return
    extra = expected["extra"]
    assert (found.events, found.steps) == (expected["events"], expected["profiler_steps"])
    assert sum(found.phase_ms.values()) == pytest.approx(found.step_ms or found.span_ms, abs=0.001)
    if lost := extra["kernels_without_launch_event"]:  # The other reader counts what earlier steps launched.
        count, _, busy_us, _ = microseconds(found.gpu)
        assert (count + lost, busy_us) == pytest.approx(
            (expected["kernel_events"], extra["launched_only_busy_us"]), abs=0.5
        )
        return
    assert microseconds(found.gpu) == wanted(expected)
    if found.steps:
        assert 1000 * found.step_ms * found.steps == pytest.approx(sum(extra["step_host_us"].values()), abs=1)
    if found.gpu:
        top = found.kernels[0]
        assert (top.name, 1000 * top.total_ms) == (
            expected["top_kernel"],
            pytest.approx(expected["top_kernel_us"], abs=0.5),
        )
        assert 1000 * found.gpu.communication_ms == pytest.approx(extra["nccl_union_us"], abs=0.5)
        assert sum(found.gpu.idle_ms.values()) == pytest.approx(found.gpu.span_ms - found.gpu.busy_ms, abs=0.001)


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("v100_resnet50_train_2021.json.gz", "input_bound"),
        ("h100_bert_infer_memory.json.gz", "gpu_idle"),
        ("mi300x_resnet_train.json.gz", "exposed_communication"),
    ],
)
def test_finds_what_each_trace_is_known_for(name, code):
    assert code in codes(analyze(Path(FOLDER, name)).traces[0])


@pytest.mark.parametrize(
    ("name", "operator", "shapes", "gflop", "mib"),
    [
        ("h100_bert_infer_memory", "addmm", [[512], [141, 512], [512, 512]], 0.0739968, 0.77637),
        ("h100_bert_infer_memory", "addmm", [[30522], [141, 512], [512, 30522]], 4.41119205, 38.211),
        ("h100_bert_infer_memory", "_scaled_dot_product_flash_attention", [[1, 8, 141, 64]] * 3, 0.040716288, 0.55078),
        ("mi300x_resnet_train", "convolution", [[10, 64, 56, 56], [64, 64, 3, 3]], 2.31211008, 7.7265625),
        (
            "mi300x_resnet_train",
            "convolution_backward",
            [*[[10, 64, 56, 56]] * 2, [64, 64, 3, 3]],
            4.62422016,
            15.453125,
        ),
        ("mi300x_resnet_train", "mm", [[10, 1000], [1000, 512]], 0.01024, 1.0054),
    ],
)
def test_the_roofline_counts_as_tracelens_does(name, operator, shapes, gflop, mib):
    found = analyze(Path(FOLDER, f"{name}.json.gz")).traces[0].roofline
    (row,) = (row for row in found.operators if (row.name, row.shapes) == (f"aten::{operator}", shapes))
    assert (row.flops / 1e9, row.bytes / 2**20) == pytest.approx((gflop, mib), rel=0.001)
    assert found.peak.source == "datasheet" and 0 < row.floor_ms < row.time_ms


def test_four_tpus_are_read():
    found = analyze(Path(FOLDER, "tpu_infer.xplane.pb.gz")).traces[0]
    assert [round(tpu.busy_ms / 1000, 1) for tpu in found.devices] == [78.8] * 4


@pytest.mark.parametrize(
    ("name", "kind", "share"), [("b200_vllm_infer", "matmul", 0.54), ("mi300x_resnet_train", "communication", 0.62)]
)
def test_the_largest_kind_of_work(name, kind, share):
    found = analyze(Path(FOLDER, f"{name}.json.gz")).traces[0].exposed()
    assert sum(each.ms for each in found.kinds if each.kind == kind) / found.work_ms == pytest.approx(share, abs=0.01)
