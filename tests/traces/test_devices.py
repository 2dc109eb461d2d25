"""Each device's work is read or named, and counts once. So is a file of another format named."""

import json
import pickle
from pathlib import Path

import pytest
from support.traces import explain, gpu_step, host, launched, mark, work, write

from profiler_kit import ProfkitError, analyze
from profiler_kit.reports import terminal, trace_report
from profiler_kit.traces.kinds import kernel_kind


def shown(events):
    return " ".join(terminal.render(trace_report.describe(analyze(write(events)), 8)).split())


def named(pid, what, tid=0, **args):
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": args}


def on(pid, tid, name, start, length, cat=""):
    return host(name, start, length, cat, tid) | {"pid": pid}


def test_a_tpus_operations_are_its_work_and_a_loop_is_not_counted_beside_its_body():
    events = [
        named(3, "process_name", name="/device:TPU:0"),
        named(3, "thread_name", 0, name="XLA Modules"),
        named(3, "thread_name", 1, name="XLA Ops"),
        on(3, 0, "jit_f", 0, 1000),
        on(3, 1, "%while.2 = f32[8] while(f32[8] %x)", 0, 500),
        on(3, 1, "%fusion.1 = f32[8] fusion(f32[8] %all-reduce.3)", 0, 500),
        on(3, 1, "%all-reduce.3 = f32[8] all-reduce(f32[8] %x)", 700, 300),
    ]
    found = explain(events)
    assert (found.gpu.name, found.gpu.busy_ms, found.gpu.communication_ms) == ("TPU 0", 0.8, 0.3)
    assert ([kernel.name for kernel in found.kernels], found.unread_devices) == (["fusion", "all-reduce"], [])


@pytest.mark.parametrize(
    ("process", "name"),
    [
        (named(3, "process_labels", labels="MTIA 0"), "MTIA 0"),
        (named(3, "process_name", name="/device:IPU:1"), "IPU 1"),
        (named(3, "process_name", name="Ascend Hardware"), "Ascend Hardware"),
    ],
)
def test_a_device_that_cannot_be_read_is_named_and_its_work_is_not_the_hosts(process, name):
    events = [named(9, "process_labels", labels="CPU"), process, host("aten::mm", 0, 10), on(3, 1, "mm", 0, 900, "new")]
    assert [operator.name for operator in explain(events).operators] == ["aten::mm"]
    assert f"{name}, whose events profkit cannot read" in shown(events)


def test_work_that_earlier_steps_launched_is_in_no_figure_and_is_no_idle_time():
    def numbered(events, number):
        return [each | {"args": {"correlation": number}} for each in events]

    events = [
        mark("ProfilerStep#1", 0, 1000),
        *numbered([work("ncclKernel", 0, 600)], 4),
        *numbered(launched("early", 10, 20, 80, stream=8), 5),
        *numbered(launched("late", 20, 700, 100), 6),
    ]
    found = explain(events)
    assert (found.earlier_device_ms, found.work_ms, found.gpu.communication_ms) == pytest.approx((0.6, 0.18, 0))
    assert (found.gpu.span_ms, found.gpu.idle_ms) == (0.28, {"queued": 0.1})
    assert "0.600 ms of device work that earlier steps launched" in shown(events)


def test_communication_has_one_share_which_leaves_out_what_computation_hides():
    sending = [host("record_param_comms", 420, 50, tid=2), *launched("ncclKernel", 430, 500, 1500, tid=2, stream=8)]
    found, text = explain(gpu_step() + sending), shown(gpu_step() + sending)
    assert (found.hidden_communication_ms, found.work_ms) == pytest.approx((0.45, found.gpu.busy_ms))
    assert "communication - 1.05 1.05 58%" in text and "1.05 58% aten::convolution_backward" in text
    assert "(communication) 0 1.05 58%" in text


@pytest.mark.parametrize(
    ("operator", "kernel"),
    [("CompiledFunction", "void deep_ep::intranode::dispatch<8>()"), ("symm_mem::all_to_all_vdev", "exchange")],
)
def test_a_collective_of_another_library_is_communication(operator, kernel):
    found = explain([host(operator, 0, 10), *launched(kernel, 2, 20, 100)])
    assert ([kind.kind for kind in found.kinds], found.gpu.exposed_communication_ms) == (["communication"], 0.1)


def test_kernels_are_known_by_their_names():
    assert [kernel_kind(name) for name in ("bmm_MxE4m3_t128x16", "small_reduce_kernel")] == ["matmul", "reduction"]


@pytest.mark.parametrize(("call", "cause"), [("cudaLaunchKernel", "outside"), ("hipGraphLaunch", "graph")])
def test_only_a_graphs_launch_is_blamed_on_a_graph(call, cause):
    launch, kernel = launched("triton_poi", 950, 1000, 5000)
    events = [*gpu_step(), launch | {"name": call}, kernel]
    assert explain(events).without_operator_ms == {cause: 5.0}
    assert ("replayed graph" in shown(events)) == (cause == "graph")


@pytest.mark.parametrize(
    ("name", "data", "said"),
    [
        ("report.nsys-rep", b"\1\2", "an Nsight Systems report"),
        ("report.sqlite", b"SQLite format 3\0", "export of Nsight Systems"),
        ("report.json", b'{"data":["a"]}\n{"Type":79,"CudaEvent":{}}', "an Nsight Systems export"),
        ("memory.pickle", pickle.dumps({"segments": [], "device_traces": []}), "a memory snapshot"),
        ("memory.json", json.dumps({"segments": []}).encode(), "a memory snapshot"),
        ("a.pftrace", b"\n\x04\x12\x02ab", "a Perfetto protobuf trace"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_is_not_read_is_named(name, data, said):
    Path(name).write_bytes(data)
    with pytest.raises(ProfkitError, match=said):
        analyze(name)
