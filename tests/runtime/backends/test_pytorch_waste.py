"""The settings that take out what a script does for nothing."""

import gc
import linecache
import sys

import pytest
import torch
from support.hooked import follow_loop
from torch import nn
from torch.utils.data import DataLoader

PLAN = {"peak_flops": 1e12, "peak_bandwidth": 1e11}
OFF = dict.fromkeys(("anomaly_detection", "gc_collect", "empty_cache", "deterministic_fill"), "off")
SETTINGS = OFF | {"gc_freeze": "on", "prefetch_factor": 3, "opencv_threads": 0}


def threads_of_opencv(rows):
    return torch.tensor([[float(sys.modules["cv2"].getNumThreads())]])


def wasteful():
    import cv2  # noqa: F401

    torch.set_deterministic_debug_mode("error")
    model, ran, seen = nn.Linear(1, 1), [], set()
    optimizer = torch.optim.SGD(model.parameters())
    gc.disable()
    gc.callbacks.append(lambda phase, _: phase == "start" and ran.append(where))
    where = "before"
    gc.collect()
    loader = DataLoader(range(12), num_workers=1, collate_fn=threads_of_opencv, multiprocessing_context="fork")
    for step, batch in enumerate(loader):
        with torch.autograd.set_detect_anomaly(True):
            model(batch).backward()
            seen.add((torch.is_anomaly_enabled(), torch.utils.deterministic.fill_uninitialized_memory, batch.item()))
        optimizer.step()
        where = "loop"
        assert gc.collect() >= 0
        torch.cuda.empty_cache()
        try:
            1 / (step % 4)
        except ZeroDivisionError:
            where = "error"
            gc.collect()
    where = "after"
    gc.collect()
    return ran, seen, gc.get_freeze_count()


def careful():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for batch in DataLoader(torch.ones(8, 1)):
        model(batch).backward()
        optimizer.step()


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("mended"))
        return follow_loop(wasteful, PLAN, SETTINGS)


def test_each_setting_takes_effect(mended):
    (result,), (_, seen, frozen) = mended.run.results, mended.returned
    assert (seen, result.facts.no_effect, result.facts.loader.prefetch_factor) == ({(False, False, 1.0)}, [], 3)
    assert frozen > 10_000 and {name: getattr(result.config, name) for name in SETTINGS} == SETTINGS
    assert result.facts.mistakes.anomaly_detection is None


def test_only_the_calls_of_the_loop_are_skipped(mended):
    # The second is that of --gc-freeze, and the loop's first call does not yet show that it is in a loop.
    assert mended.returned[0] == ["before", "before", "loop", "error", "error", "error", "after"]


def test_the_facts_have_the_span_of_each_call_that_is_taken_out(mended):
    taken_out = mended.run.results[0].facts.mistakes.taken_out
    calls = {
        name: linecache.getline(__file__, place.line)[place.column : place.end_column]
        for name, (place,) in taken_out.items()
    }
    assert calls == {
        "anomaly_detection": "torch.autograd.set_detect_anomaly(True)",
        "gc_collect": "gc.collect()",
        "empty_cache": "torch.cuda.empty_cache()",
    }


def test_the_recipe_gives_each_place_and_each_catch(mended):
    (result,) = mended.run.results
    (place,) = result.facts.mistakes.taken_out["empty_cache"]
    assert f"# test_pytorch_waste.py:{place.line}: take out torch.cuda.empty_cache()" in result.recipe
    assert "# torch will then keep more GPU memory reserved." in result.recipe
    assert result.recipe[-1].startswith("# no edit gives --gc-collect: ")


def test_a_setting_with_nothing_to_change_says_so():
    (result,) = follow_loop(careful, PLAN, SETTINGS).run.results
    assert result.facts.no_effect == ["anomaly_detection", "deterministic_fill", "opencv_threads", "prefetch_factor"]
