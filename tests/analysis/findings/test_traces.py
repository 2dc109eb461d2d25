"""Each finding, where it fires and where it must not."""

from pathlib import Path

import pytest
from support.program import codes
from support.traces import explain, host, launched, mark, work, write

from profiler_kit import analyze

STEP = mark("ProfilerStep#1", 0, 1000)
LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"


def loading(data_us, busy_until=None):
    kernels = [*launched("a", 0, 1, busy_until), *launched("b", 900, 905, 90)] if busy_until else []
    return [STEP, mark(LOADER, 10, data_us), host("aten::mm", 899, 100), *kernels]


def launching(kernel_us):
    launches = [event for at in range(0, 1000, 50) for event in launched("k", at, at + 2, kernel_us)]
    return [STEP, host("aten::mm", 0, 1000), *launches]


def waiting(operator):
    wait = host("cudaStreamSynchronize", 510, 300, "cuda_runtime")
    return [STEP, *launched("k", 0, 2, 800), wait, *([host(operator, 500, 400)] if operator else [])]


def copying(purpose, length, to="float"):
    copy = host("aten::copy_", 0, length - 1, **{"Input type": [to, "float", "Scalar"]})
    return [host(purpose, 0, length), copy, host("aten::mm", 500, 500)]


def updating(length):
    return [STEP, host("aten::mm", 0, 500), mark("Optimizer.step#Adam.step", 500, 500), host("aten::mul_", 500, length)]


def compiled(second_at):
    return [STEP, host("Torch-Compiled Region: 0/0", 0, 500), host("Torch-Compiled Region: 1/0", second_at, 100)]


def communicating(start):
    return [work("gemm", 0, 1000), work("ncclKernel_AllReduce", start, 400, stream=8)]


@pytest.mark.parametrize(
    ("code", "fires", "quiet"),
    [
        ("input_bound", loading(800), loading(20)),
        ("input_bound", loading(800, busy_until=20), loading(800, busy_until=890)),
        ("gpu_idle", launching(5), launching(48)),
        ("host_sync", waiting("aten::item"), waiting(None)),
        ("layout_conversions", copying("aten::contiguous", 300), copying("aten::contiguous", 10)),
        ("layout_conversions", copying("aten::contiguous", 300), copying("aten::clone", 300)),
        ("dtype_conversions", copying("aten::_to_copy", 300, "c10::Half"), copying("aten::_to_copy", 10, "c10::Half")),
        ("layout_conversions", copying("aten::_to_copy", 300), copying("aten::_to_copy", 10)),
        ("heavy_optimizer", updating(400), updating(50)),
        ("heavy_optimizer", updating(400), [mark("ProfilerStep#1", 0, 10_000), *updating(400)[1:]]),
        (
            "layout_conversions",
            [STEP, *copying("aten::contiguous", 300)],
            [mark("ProfilerStep#1", 0, 10_000), *copying("aten::contiguous", 300)],
        ),
        ("graph_breaks", compiled(300), compiled(600)),
        ("exposed_communication", communicating(1000), communicating(500)),
    ],
)
def test_fires_and_stays_quiet(code, fires, quiet):
    assert (codes(explain(fires)), codes(explain(quiet))) == ([code], [])


def test_short_kernels_are_called_launch_bound_unless_tracing_made_the_gaps():
    assert "launch-bound" in explain(launching(5)).findings[0].message
    assert codes(explain(launching(25), profkit={"timed_step_ms": 0.5})) == []


@pytest.mark.parametrize(("late_us", "expected"), [(400, ["straggler"]), (10, [])])
def test_the_rank_that_the_others_wait_for(late_us, expected):
    for rank, compute_us in enumerate((500, 500 + late_us, 500)):
        events = [work("gemm", 0, compute_us), work("ncclKernel_AllReduce", compute_us, 1000 - compute_us)]
        write(events, f"job/{rank}.json", distributedInfo={"rank": rank})
    analysis = analyze("job")
    assert codes(analysis) == expected
    assert all(finding.message.startswith("Rank 1 ") for finding in analysis.findings)


@pytest.mark.parametrize("ending", [b', {"ph": "X", "ca', b","], ids=["within an event", "between events"])
def test_the_missing_part_of_a_file_is_not_blamed_on_the_host(ending):
    whole = Path(write(launching(5)))
    whole.write_bytes(whole.read_bytes().removesuffix(b"]}") + ending)
    assert codes(analyze(whole).traces[0]) == ["trace_damaged"]


def test_a_repaired_name_hides_no_finding():
    whole = Path(write(launching(5)))
    whole.write_bytes(whole.read_bytes().replace(b"aten::mm", b'aten::"mm'))
    assert codes(analyze(whole).traces[0]) == ["trace_damaged", "gpu_idle"]
