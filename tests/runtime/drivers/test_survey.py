"""Where forward ends must not depend on what else the machine is doing."""

from pathlib import Path
from types import SimpleNamespace

import pytest

import profiler_kit
from profiler_kit.runtime.device import Device
from profiler_kit.runtime.drivers import survey
from profiler_kit.runtime.recorder import Recorder

SCRIPT = """
import time, torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(1000):
    loss = model(torch.ones(2)).sum()
    time.sleep(0.05 if step > 3 or not torch.backends.cudnn.deterministic else 0)
    loss.backward()
    optimizer.step()
"""


@pytest.mark.parametrize(("waits_for", "is_other"), [("nothing", True), ("a core", False), ("the GPU", False)])
def test_a_call_is_not_slow_for_its_waits(waits_for, is_other, monkeypatch):
    ns = SimpleNamespace(now=0, queued=0, gpu=10**7 * (waits_for == "the GPU"))

    def synchronize():
        ns.now, ns.gpu = ns.now + ns.gpu, 0

    def call():
        ns.now, ns.gpu = ns.now + (ns.gpu if waits_for == "the GPU" else 10**7), 0
        ns.queued += 10**7 * (waits_for == "a core")

    monkeypatch.setattr(survey, "perf_counter_ns", lambda: ns.now)
    monkeypatch.setattr(survey, "queued_ns", lambda: ns.queued)
    recorder = Recorder(print, watched=True)
    recorder.use(Device(stream=lambda: SimpleNamespace(query=lambda: not ns.gpu, synchronize=synchronize)))
    recorder.clock.mark("forward")
    surveyed = survey.Survey(recorder, lambda: 0, set(), None)
    surveyed.resume()
    call()
    surveyed.pause()
    assert surveyed.other_functions(surveyed.forward_bounds()) == [call.__code__] * is_other


@pytest.mark.slow
def test_all_trials_of_a_script_end_forward_at_the_same_line():
    Path("train.py").write_text(SCRIPT)
    options = {"rounds": 1, "steps": 3, "numerics": False, "trace": False, "mlflow": False}
    run = profiler_kit.run(script="train.py", set={"cudnn.deterministic": [False, True]}, **options)
    assert [result.phase_ms["other"] >= 50 for result in run.results] == [True, True]
