"""Traces that read well and still mislead."""

from pathlib import Path

import pytest
from support.program import codes
from support.traces import explain, host, launched, mark, work, write

from profiler_kit.reports import trace_report, trace_tables
from profiler_kit.traces.kinds import kernel_kind
from profiler_kit.traces.reading import read_trace
from profiler_kit.traces.timeline import timeline_of


def steps(*counts):
    """Each step has this many operators of 100 µs."""
    events, at = [], 0
    for number, count in enumerate(counts):
        events += [mark(f"ProfilerStep#{number}", at, 100 * count + 10)]
        events += [host("aten::mm", at + 100 * each, 100) for each in range(count)]
        at += 100 * count + 10
    return events


@pytest.mark.parametrize(
    ("counts", "whole"),
    [
        ((10, 10, 10, 0), (10, 10, 10)),
        ((10, 10, 7), (10, 10)),
        ((2, 10, 10, 1), (10, 10)),
        ((99, 1), (99,)),
        ((99, 6), (99, 6)),
        ((99, 6, 6), (99, 6, 6)),
        ((10, 14, 6), (10, 14, 6)),
        ((10, 1, 10), (10, 1, 10)),
    ],
)
def test_a_step_that_was_cut_short_is_in_no_figure(counts, whole):
    found = explain(steps(*counts))
    assert (found.steps, found.partial_steps) == (len(whole), len(counts) - len(whole))
    assert (found.step_ms, found.operators[0].calls) == (
        pytest.approx(0.1 * sum(whole) / len(whole) + 0.01),
        sum(whole),
    )


def kernels(start=lambda at: 1000 * at + 5, length=lambda at: 990):
    return [launched("gemm", 1000 * at, start(at), length(at)) for at in range(20)]


@pytest.mark.parametrize(
    ("pairs", "said"),
    [
        ([pair[:1] if at % 5 else pair for at, pair in enumerate(kernels())], "16 of 20 kernel launches have no"),
        ([pair[:1] for pair in kernels()], "20 of 20"),
        (kernels(start=lambda at: 1000 * at - 500), "before their launch"),
        (kernels(length=lambda at: 0), "no length"),
        (kernels(length=lambda at: 9000 if at == 3 else 990), "length is wrong"),
    ],
)
def test_device_records_that_cannot_be_true_are_damage(pairs, said):
    (finding,) = explain([event for pair in pairs for event in pair]).findings
    assert finding.code == "trace_damaged" and said in finding.message


def test_launches_into_a_graphs_capture_need_no_kernel():
    edges = [host(f"cudaStream{edge}Capture", at, 1, "cuda_runtime") for edge, at in (("Begin", 9999), ("End", 30000))]
    events = [event for at, pair in enumerate(kernels()) for event in pair[: 1 if at >= 10 else 2]]
    assert codes(explain(events + edges)) == []


def lagging():
    """The host launches a step in 1 ms, and the GPU needs 3."""
    return [
        event
        for at in range(3)
        for event in (
            mark(f"ProfilerStep#{at}", 1000 * at, 1000),
            *launched("gemm", 1000 * at + 1, 3000 * at + 5, 3000),
        )
    ]


def test_the_headline_is_a_step_that_the_gpu_can_keep_up_with():
    found = explain(lagging())
    assert (found.step_ms, found.device_step_ms) == (1, 3)
    assert trace_report.step_line(found).startswith("3.00 ms on the GPU")


def test_the_timeline_shows_the_work_of_other_steps_for_what_it_is():
    stream = timeline_of(read_trace(Path(write(lagging()))), 100).lanes[-1]
    assert [(each[0], each[1], each[4]) for each in stream.slices] == [(0, 2.005, "another step"), (2.005, 3, "matmul")]


def test_a_gpu_that_idles_with_work_queued_is_a_finding():
    events = [event for at in range(20) for event in launched("gemm", at, 100 + 1000 * at, 400)]
    (finding,) = explain(events).findings
    assert finding.code == "gpu_idle" and "already launched" in finding.message


def test_a_share_in_a_finding_is_the_tables():
    found = explain([work("ncclAllReduce", 0, 500, stream=8), work("nchwToNhwc", 0, 200), work("gemm", 200, 300)])
    assert "40% of device time" in found.findings[codes(found).index("layout_conversions")].message
    assert ["layout copies", "40%"] in [[row[0], row[-1]] for row in trace_tables.kinds(found.exposed(), 9)[0].rows]


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("split_embedding_forward_unweighted_kernel<fbgemm_gpu::Half>", "embedding"),
        ("fbgemm_gpu::permute_pooled_embs_kernel<float>", "embedding"),
        ("vllm::rotary_embedding_kernel", "elementwise"),
        ("ampere_sgemm_128x64_nn", "matmul"),
        ("kernel_batched_gemm_xdlops_bwd_weight", "convolution"),
    ],
)
def test_a_fragment_of_a_name_does_not_decide_its_kind(name, kind):
    assert kernel_kind(name) == kind


def test_async_events_are_counted_and_an_ends_arguments_are_read():
    begin = {"ph": "B", "cat": "cpu_op", "name": "aten::mm", "pid": 9, "tid": 1, "ts": 0}
    end = begin | {"ph": "E", "ts": 50, "args": {"Input Dims": [[2, 3], [3, 4]]}}
    found = explain([begin, end, begin | {"ph": "b", "id": 1}, end | {"ph": "e", "id": 1}])
    assert (found.async_events, [each.shapes for each in found.shapes]) == (2, ["[[2, 3], [3, 4]]"])
