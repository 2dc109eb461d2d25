"""Figures that can be checked by hand."""

import json

import numpy as np
import pytest
from hypothesis import given, strategies as st
from support.traces import explain, gpu_step, host, launched, mark, node, recorded, work, write

from profiler_kit import analyze
from profiler_kit.traces import kinds, tree
from profiler_kit.traces.spans import Spans

intervals = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), max_size=25)


def as_arrays(pairs):
    start, length = np.array(pairs, np.int64).reshape(-1, 2).T
    return start, start + length


@given(intervals, intervals)
def test_spans_agree_with_sets(first, second):
    a, b = ({moment for start, length in pairs for moment in range(start, start + length)} for pairs in (first, second))
    one, other = Spans.union(*as_arrays(first)), Spans.union(*as_arrays(second))
    assert (one.length, one.overlap(other)) == (len(a), len(a & b))
    assert set(np.flatnonzero(one.holds(np.arange(90)))) == a


@given(intervals)
def test_nesting_agrees_with_a_search(pairs):
    start, end = as_arrays(sorted(pairs, key=lambda pair: (pair[0], -pair[1])))
    expected = [
        next((j for j in reversed(range(i)) if end[j] > (start[i] + end[i]) // 2), -1) for i in range(len(start))
    ]
    assert tree.nest(np.zeros(len(start)), start, end).tolist() == expected


def test_a_gpu_step():
    found = explain(gpu_step())
    assert (found.steps, found.step_ms, found.basis) == (1, 1.0, "device")
    assert found.phase_ms == {"data": 0.1, "forward": 0.08, "backward": 0.2, "update": 0.1, "other": 0.52}
    assert found.phase_device_ms == {"forward": 0.3, "backward": 0.4, "update": 0.05}
    assert [(op.name, op.self_ms, op.device_ms, op.phase_ms) for op in found.operators[:2]] == [
        ("aten::convolution_backward", 0.099, 0.4, {"backward": 0.4}),
        ("aten::cudnn_convolution", 0.049, 0.3, {"forward": 0.3}),
    ]
    assert [(each.shapes, each.device_ms) for each in found.shapes] == [("[[8, 3, 32, 32], [4]]", 0.3)]
    assert [(m.name, m.parent, m.forward_ms, m.backward_ms) for m in found.modules] == [
        ("Net", None, 0.3, 0.4),
        ("body", "Net", 0.3, 0.4),
        ("body.0", "body", 0.3, 0.4),
    ]
    assert found.kernel_kinds == {"convolution": 0.7, "elementwise": 0.05}
    assert (found.gpu.kernel_count, found.gpu.busy_ms, found.gpu.span_ms) == (3, 0.75, 0.82)
    assert found.gpu.idle_ms == {"queued": 0.07}


def test_overlapping_work_is_a_union_and_exposure_is_what_nothing_hides():
    gpu = explain(
        [
            work("gemm", 0, 100),
            work("ncclKernel_AllReduce", 50, 100, stream=8),
            work("Memcpy HtoD", 120, 50, cat="gpu_memcpy", stream=9),
            work("forward", 0, 500, cat="gpu_user_annotation"),
            mark("nccl:all_reduce", 0, 400),
        ]
    ).gpu
    assert (gpu.kernel_ms, gpu.busy_ms, gpu.span_ms) == (0.2, 0.17, 0.17)
    assert (gpu.communication_ms, gpu.exposed_communication_ms, gpu.exposed_copy_ms) == (0.1, 0.05, 0.02)


def test_a_gap_says_what_the_host_was_doing():
    events = [
        *launched("a", 0, 5, 10),
        mark("data", 15, 900),
        host("aten::stack", 20, 800),
        *launched("b", 990, 1015, 5),
    ]
    gpu = explain(events).gpu
    assert [(gap.ms, gap.host) for gap in gpu.gaps] == [(1.0, "data: aten::stack")]
    assert gpu.idle_ms == {"data": 0.9, "other": 0.1}


def test_backward_goes_to_the_last_forward_operator_with_its_number_on_the_right_thread():
    events = [
        *(mark(f"module: {name} (Linear)", at, 10) for name, at in (("peeks", 0), ("makes", 10), ("next", 20))),
        *(recorded("aten::linear", at, 10, number) for at, number in ((0, 7), (10, 7), (20, 8))),
        mark("module: elsewhere (Linear)", 30, 10, tid=3),
        recorded("aten::linear", 30, 10, 7, tid=3),
        node("AddmmBackward0", 100, 30, 8),
        node("AddmmBackward0", 130, 50, 7),
        host("autograd::engine::evaluate_function: torch::autograd::AccumulateGrad", 180, 5, tid=2),
        node("FromBeforeTheTrace", 190, 9, 1),
    ]
    found = explain(events)
    assert {m.name: m.backward_ms for m in found.modules} == {"peeks": 0, "makes": 0.055, "next": 0.03, "elsewhere": 0}
    assert found.unattributed_ms == {"forward": 0, "backward": 0.009}


def test_the_memory_peak_and_its_holders():
    def allocation(at, size, address, total):
        args = {"Bytes": size, "Addr": address, "Total Allocated": total, "Device Type": 1, "Device Id": 0}
        return {"ph": "i", "name": "[memory]", "pid": 9, "tid": 2 if at > 300 else 1, "ts": at, "args": args}

    changes = [(115, 500, 1, 1500), (116, 70, 2, 1570), (117, -70, 2, 1500), (315, 200, 2, 1700), (400, -500, 1, 1200)]
    use = explain(gpu_step() + [allocation(*change) for change in changes]).memory
    assert (use.peak_bytes, use.peak_phase, use.peak_operator, use.peak_module) == (
        1700, "backward", "ConvolutionBackward0", "body.0",
    )  # fmt: skip
    holders = {holder.operator: holder.bytes for holder in use.holders}
    assert holders == {"(made before the trace)": 1000, "aten::conv2d": 500, "ConvolutionBackward0": 200}
    assert max(level for _, level in use.series) == 1700


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("sm90_xmma_fprop_implicit_gemm_bf16", "convolution"),
        ("ampere_sgemm_128x64_tn", "matmul"),
        ("Cijk_Ailk_Bljk_BBS_BH", "matmul"),
        ("void cudnn::ops::nchwToNhwcKernel<float>", "copy"),
        ("void at::native::elementwise_kernel<at::native::direct_copy_kernel_cuda", "copy"),
        ("triton_poi_fused_add_1", "elementwise"),
        ("triton_poi_fused_convolution_relu_2", "elementwise"),
        ("ncclDevKernel_Generic", "communication"),
    ],
)
def test_kinds_of_kernel(name, kind):
    assert kinds.kernel_kind(name) == kind


def test_the_difference_matches_kinds_where_names_differ(cli):
    write(gpu_step(), "before.json")
    after = json.loads(json.dumps(gpu_step(conv_us=100)).replace("cudnn_convolution", "miopen_convolution"))
    write(after + launched("nchwToNhwcKernel", 140, 230, 60), "after.json")
    (found,) = analyze("after.json", against="before.json").differences
    assert [
        (change.name, round(change.ms, 3)) for change in found.kinds[:2] + found.modules[:1] + found.phases[:1]
    ] == [
        ("convolution forward", -0.2),
        ("layout copies", 0.06),
        ("body.0", -0.14),
        ("forward, on the device", -0.14),
    ]
    assert (
        "convolution forward -0.200 ms, layout copies +0.0600 ms"
        in cli("analyze", "after.json", "--against", "before.json").out
    )


def test_a_folder_gives_its_ranks_in_order_and_json_has_the_promised_keys(cli):
    for rank in (10, 2):
        write(gpu_step(), f"job/{12 - rank}.json", distributedInfo={"rank": rank})
    write([], "job/settings.json")
    done = cli("analyze", "job", "--format", "json")
    first, second = json.loads(done.out)["traces"]
    assert (done.code, first["rank"], second["rank"], "settings.json" in done.err) == (0, 2, 10, True)
    assert {"steps", "phase_ms", "dropped_events", "findings"} <= first.keys()
    assert {"name", "calls", "self_ms", "device_ms"} <= first["operators"][0].keys()
    assert {"name", "forward_ms", "backward_ms"} <= first["modules"][0].keys()
    assert {"name", "calls", "total_ms"} <= first["kernels"][0].keys()
    assert {"kernel_count", "kernel_ms", "busy_ms", "span_ms"} <= first["gpu"].keys()


def test_gradients_sent_from_inside_a_layer_are_no_cost_of_that_layer():
    sending = [host("record_param_comms", 420, 50, tid=2), *launched("ncclKernel", 430, 500, 5000, tid=2, stream=8)]
    backward_ms = {module.name: module.backward_ms for module in explain(gpu_step() + sending).modules}
    assert (backward_ms["body.0"], backward_ms["(communication)"]) == (0.4, 5.0)


def test_work_without_an_operator_counts_by_its_own_name_and_shrinks_the_shares():
    replayed = launched("ampere_sgemm_128x64", 950, 1000, 5000)
    found = explain([*gpu_step(), *replayed, work("ncclKernel_AllReduce", 0, 1750, stream=8)])
    by_kind = {kind.kind: kind.ms for kind in found.kinds}
    assert (by_kind["matmul"], by_kind["communication"]) == (5.0, 1.75)
    assert (found.work_ms, found.device_ms_without_operator, found.unattributed_ms["other"]) == pytest.approx(
        (6.0, 6.75, 6.75)
    )


def test_a_gpu_and_its_card_are_fields_of_their_own():
    path = write(gpu_step(), deviceProperties=[{"id": 0, "name": "Radeon (TM) Pro"}])
    (gpu,) = analyze(path).traces[0].devices
    assert (gpu.name, gpu.device, gpu.card) == ("GPU 0 (Radeon (TM) Pro)", "GPU 0", "Radeon (TM) Pro")
