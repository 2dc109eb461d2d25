import ctypes.util
from pathlib import Path

import pytest
from support.program import codes, profkit

import profiler_kit

# glibc maps a block of this size afresh each time, unless it is told to keep it.
CHURN = """
import sys
def step():
    bytearray(40_000_000)[::4096] = bytes(9766)
for _ in range(int(sys.argv[1])):
    step()
"""


def test_retained_memory_ends_the_page_faults_and_the_baseline_is_left_as_it_is():
    Path("train.py").write_text(CHURN)
    options = {"allocator": "default,retain", "step_fn": "step", "steps": 4, "trace": False, "mlflow": False}
    plain, retained = profiler_kit.run(script="train.py", arguments=[1000], **options).results
    assert [each.environment["allocator"] for each in (plain, retained)] == ["default", "retain"]
    assert plain.page_faults_per_step > 15 > retained.page_faults_per_step and plain.system_ms_per_step > 0
    assert "page_faults" not in codes(retained) and "MALLOC_MMAP_MAX_=0" in retained.recipe[1]


def test_a_library_is_preloaded_where_the_machine_has_it(measure):
    names = {"mimalloc": "mimalloc", "tcmalloc": "tcmalloc_minimal"}
    if not ctypes.util.find_library(names["tcmalloc"]) or ctypes.util.find_library(names["mimalloc"]):
        pytest.skip("needs tcmalloc, and no mimalloc")
    missing, loaded = measure(":convnet", allocator=list(names)).results
    assert (missing.status, "no mimalloc" in missing.message) == ("unsupported", True)
    assert (loaded.environment["allocator"], "LD_PRELOAD=libtcmalloc" in loaded.recipe[1]) == ("tcmalloc", True)


def test_retain_under_another_allocator_is_said_to_have_no_effect():
    if not (library := ctypes.util.find_library("tcmalloc_minimal")):
        pytest.skip("needs tcmalloc")
    Path("train.py").write_text(CHURN)
    options = ["--no-mlflow", "--allocator", "retain", "--step-fn", "step"]
    done = profkit("watch", *options, "train.py", "9", cwd=".", LD_PRELOAD=library)
    assert "but the process has tcmalloc" in done.stderr
    assert profiler_kit.load_run().results[0].config.allocator == "default"
