import multiprocessing
from types import SimpleNamespace

import pytest
from support import made_up
from support.program import codes

from profiler_kit.analysis.results import results_of
from profiler_kit.core.facts import Facts, Loader
from profiler_kit.core.measurement import Block, WorkersMemory
from profiler_kit.runtime.loader_memory import LoaderMemory

MB = 10**6


def with_workers(size_at, ages):
    phases = {"data": [5.0], "forward": [1.0], "backward": [1.0], "update": [1.0]}
    blocks = [Block(phase_ms=phases, workers=WorkersMemory(age, size_at(age))) for age in ages]
    measurement = made_up.measurement([made_up.trial(blocks)])
    measurement.facts = Facts(loader=Loader(num_workers=1, epoch_batches=100))
    return results_of([measurement], 2)[0][0]


@pytest.mark.parametrize("every", [7, 130])
def test_workers_that_restart_with_each_epoch_do_not_hide_their_growth(every):
    result = with_workers(lambda age: 30 * MB + 2 * MB * age, [step % 100 for step in range(0, 20 * every, every)])
    said = {finding.code: finding.message for finding in result.findings}
    assert "2 MB in each step in the loader's worker" in said["memory_grows"] and "200 MB" in said["memory_grows"]
    assert "num_workers" not in said["input_bound"] and "persistent_workers" not in said["input_bound"]


def test_workers_that_warm_up_in_each_epoch_do_not_seem_to_grow():
    # Each reading is larger than the one before, since it falls a little later into its epoch.
    result = with_workers(lambda age: 5 * MB * min(age, 20), [4, 8, 12, 16, 20, 60, 70, 80, 90])
    assert "memory_grows" not in codes(result)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_count_with_their_own_pages_and_not_those_that_they_share(method):
    shared, context, memory = b"x" * (150 * MB), multiprocessing.get_context(method), LoaderMemory()
    ready = context.Event()
    # A spawned worker would import this file, and torch with it.
    code = f"import time; kept = b'x' * {50 * MB}; ready.set(); time.sleep(60)"
    worker = context.Process(target=exec, args=(code, {"ready": ready}))
    worker.start()
    try:
        memory.follow(SimpleNamespace(_workers=[worker]))
        assert ready.wait(60) and 50 * MB < memory.read().bytes <= memory.peak_bytes < len(shared)
    finally:
        worker.kill()
        worker.join()
    assert memory.read() is None
