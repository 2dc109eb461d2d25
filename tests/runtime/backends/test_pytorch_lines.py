"""Backward's time goes to the line that caused it. A comment names each line that a test looks for."""

import importlib
import linecache
import sys
import threading
import time
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from support.hooked import follow_loop
from torch import nn
from torch.utils.checkpoint import checkpoint

from profiler_kit import analyze
from profiler_kit.core.line_log import NO_LINE
from profiler_kit.core.messages import Trace
from profiler_kit.runtime.backends.pytorch import line_tracer
from profiler_kit.runtime.backends.pytorch.tracing import TorchTracer

LIBRARY = """
import time, torch

def slow_backward(x, ms):
    y = x.clone()
    if y.grad_fn:
        y.grad_fn.register_prehook(Sleep(ms))
    return y

class Sleep:
    def __init__(self, ms):
        self.ms = ms
    def __call__(self, gradients):
        time.sleep(self.ms / 1000)

class Block(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)  # library's layer

def fit(model, start):
    tracer = start()
    for _ in range(tracer.steps):
        model(torch.ones(2, 4)).sum().backward()  # library's loss
        tracer.end_step()
    tracer.stop()
    tracer.save()
"""


@pytest.fixture
def library(monkeypatch):
    (folder := Path('odd "é\\ name/site-packages').absolute()).mkdir(parents=True)
    (folder / "some_library.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("some_library")
    del sys.modules["some_library"]


START = partial(TorchTracer, torch.device("cpu"), Trace("trace.json.gz", 2, False, None), watched=True)


def traced(step):
    tracer = START()
    try:
        for index in range(tracer.steps):
            step(index)
            tracer.end_step()
    finally:
        tracer.stop()
    tracer.save()
    return analyze("trace.json.gz").traces[0]


def by_comment(found):
    return {linecache.getline(each.file, each.line).partition("# ")[2].strip(): each for each in found.lines}


def weight():
    return torch.ones(4, requires_grad=True)


def test_a_node_goes_to_the_line_that_made_it_in_steps_whose_graphs_differ(library):
    def step(index):
        x = weight()
        for _ in range(index):
            x = x.cumsum(0)  # more each step
        if index == 2:
            x = library.slow_backward(x, 200)  # one step
        for _ in range(2):
            x = x[1:]  # view
            x = library.slow_backward(x, 20)  # each pass
        x.sum().backward()

    found = traced(step)
    lines = by_comment(found)
    assert lines["one step"].ms_per_step >= 100 and lines["each pass"].ms_per_step >= 40
    assert [lines[name].calls for name in ("more each step", "one step", "view")] == [
        "aten::cumsum",
        "aten::clone",
        "aten::slice",
    ]
    assert {each.phase for each in found.lines} == {"backward"} and lines["view"].function.endswith("step")
    assert sum(each.ms_per_step for each in found.lines) == pytest.approx(found.phase_ms["backward"], rel=0.01)


def test_a_loop_of_tiny_operators_gets_the_engines_time_too():
    def step(index):
        x, loss = weight(), 0
        for at in range(200):
            loss = loss + x[at % 4] ** 2  # loop
        loss.backward()

    found = traced(step)
    assert by_comment(found)["loop"].ms_per_step == pytest.approx(found.phase_ms["backward"], rel=0.01)


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_code_within_backward_has_its_own_lines(library, reentrant):
    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return x * 2

        @staticmethod
        def backward(context, gradient):
            time.sleep(0.02)  # custom
            return gradient

    def hook(gradient):
        time.sleep(0.03)  # hook

    def block(x):
        time.sleep(0.04)  # again
        return x.sin()  # inside

    def step(index):
        x = Custom.apply(weight())  # applied
        x.register_hook(hook)
        x = checkpoint(block, x, use_reentrant=reentrant)
        x = checkpoint(library.slow_backward, x, 50, use_reentrant=reentrant)  # library's block
        x.sum().backward()

    found = traced(step)
    lines = by_comment(found)
    for name, least in {"custom": 20, "hook": 30, "again": 40, "library's block": 50, "inside": 0}.items():
        assert lines[name].ms_per_step > least
    assert lines["applied"].calls == "Custom"
    assert sum(each.ms_per_step for each in found.lines) <= found.phase_ms["backward"] + 1e-3


def test_under_a_trainer_the_librarys_own_layer_stands_in_for_the_line(library):
    class Own(nn.Module):
        def forward(self, x):
            return inner(x)  # own layer

    inner = library.Block(4, 4)
    model = nn.Sequential(library.Block(4, 4), Own())
    library.fit(model, START)
    lines = by_comment(analyze("trace.json.gz").traces[0])
    assert lines.keys() == {"own layer", "library's layer", "library's loss"}
    assert (lines["library's layer"].function, lines["library's layer"].calls) == ("Block.forward", "aten::linear")


def test_a_compiled_region_goes_to_the_line_that_calls_it_and_is_not_compiled_again():
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    def step(index):
        y = compiled(weight())  # compiled
        y.sum().backward()  # sum

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="aot_eager")
    step(0)
    before = {name: dict(counts) for name, counts in torch._dynamo.utils.counters.items()}
    lines = by_comment(traced(step))
    after = {name: dict(counts) for name, counts in torch._dynamo.utils.counters.items()}
    torch._dynamo.utils.counters.clear()
    assert (lines.keys(), after) == ({"compiled", "sum"}, before)


def test_after_much_plain_python_nothing_is_given_to_the_line_that_ran_last(monkeypatch):
    def step(index):
        tracer_is_on.append(sys.gettrace() is not None)

    tracer_is_on = []
    monkeypatch.setattr(line_tracer, "MAX_EVENTS", 1000)
    tracer = line_tracer.LineTracer()
    step(0)
    sum(each for each in range(1000))
    step(1)
    assert tracer.log().threads[0].place[-1] == NO_LINE
    tracer.follow()
    with tracer.paused():
        step(2)
    step(3)
    tracer.stop()
    assert tracer_is_on == [True, False, False, True] and sys.gettrace() is None


def test_a_debugger_keeps_its_place_and_no_tensor_is_kept_alive():
    def step(index):
        x = weight()
        alive = weakref.ref(x)
        x.sum().backward()
        del x
        assert alive() is None

    assert traced(step).lines
    sys.settrace(own := lambda *_: None)
    try:
        assert (traced(step).lines, sys.gettrace()) == ([], own)
    finally:
        sys.settrace(None)


def test_autograds_own_thread_is_followed_until_the_trace_ends():
    def in_backward():
        loss.backward()
        weight().sum()
        followed.append(sys.gettrace() is not None)
        tracer.stop()
        followed.append(sys.gettrace() is not None)

    # The hook is for a tensor that is not on the CPU.
    tracer, followed = line_tracer.LineTracer(), []
    loss = torch.ones(2, device="meta", requires_grad=True).sum()
    tracer.follow_backward([loss], stands_in=False)
    (thread := threading.Thread(target=in_backward)).start()
    thread.join()
    assert followed == [True, False] and sys.gettrace() is None
    assert [each.tid for each in tracer.log().threads] == [threading.get_native_id(), thread.native_id]


def two_models_with_accumulation():
    torch.manual_seed(0)
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)
    optimizer = torch.optim.SGD([*first.parameters(), *second.parameters()], lr=0.01)
    for index, batch in enumerate(torch.utils.data.DataLoader(torch.randn(40, 4))):
        hidden = first(batch)  # first
        second(hidden).sum().backward()  # second
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    return first.weight.tolist(), sys.gettrace()


def test_a_watched_loop_has_lines_and_trains_as_it_would():
    watched = follow_loop(two_models_with_accumulation, {"trace": True, "trace_after": 2})
    assert by_comment(watched.run.results[0].analysis).keys() == {"first", "second"}
    assert watched.returned == two_models_with_accumulation()
