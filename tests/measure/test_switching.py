"""Searches within one running trial, and trials that start together. The models sleep."""

import re
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import profiler_kit
from profiler_kit.core import messages as m
from profiler_kit.measure.commands import runner
from profiler_kit.measure.schedule import held
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers.processes import WorkerFailed

QUICK = {"allocator": "default", "compile": "as-is", "threads": 1, "steps": 2, "trace": False, "mlflow": False}

WORKLOAD = """
import os, time, torch
from profiler_kit import Workload
def build(batch_size):
    model = torch.nn.Conv2d(3, 4, 3)
    def loss(model, batch):
        if not model.weight.is_contiguous():
            os._exit(9)
        time.sleep(0.002 if torch.are_deterministic_algorithms_enabled() else 0.03)
        return model(batch).float().square().mean() * (float("nan") if torch.is_autocast_enabled("cpu") else 1)
    return Workload(model=model, batch=torch.randn(batch_size, 3, 8, 8), loss=loss)
"""

SCRIPT = """
import time, torch
print("began", time.time())
time.sleep(START_S)
def collate(samples):
    time.sleep(0.1 if torch.utils.data.get_worker_info() else 0)
    return torch.randn(2, 3, 8, 8)
class Net(torch.nn.Conv2d):
    def forward(self, x):
        time.sleep(0.01 + 0.06 * (torch.is_autocast_enabled("cpu") or not self.weight.is_contiguous()))
        return super().forward(x)
net = Net(3, 4, 3)
optimizer = torch.optim.SGD(net.parameters(), 0.01)
print("ready", time.time())
for step, images in enumerate(torch.utils.data.DataLoader(range(100_000), collate_fn=collate, batch_size=2)):
    net(images).square().mean().backward()
    optimizer.step()
    print("stepped", time.time())
"""


@pytest.fixture
def starts(monkeypatch):
    """The label of each worker's config, which is empty for one that only validates."""
    found, start = [], Job.new_worker
    monkeypatch.setattr(Job, "new_worker", lambda job, site: found.append(job.measurement.label) or start(job, site))
    return found


def outcomes(run):
    return {each.name: (each.outcome, each.is_switched) for each in run.tuning.settings}


def test_a_crash_or_a_nan_costs_only_its_own_setting(shared_launcher):
    Path("model.py").write_text(WORKLOAD)
    lists = {"precision": "fp32,bf16", "memory_format": "nchw,nhwc", "set": {"deterministic": [False, True]}}
    run = profiler_kit.tune("model.py:build", device="cpu", optimizer="sgd", warmup=1, time=200, **QUICK, **lists)
    assert outcomes(run) == {
        "precision": ("numerics_differ", True),
        "memory_format": ("failed", True),
        "set.deterministic": ("kept", True),
    }
    assert run.results[1].comparison.verdict == "faster" and run.results[1].numerics.ok


def test_a_scripts_settings_are_tried_in_its_first_trial(slow, starts):
    Path("train.py").write_text(SCRIPT.replace("START_S", "0"))
    lists = {"precision": "as-is,bf16", "memory_format": "as-is,nhwc", "workers": "as-is,1"}
    run = profiler_kit.tune(script="train.py", optimizer="as-is", gc_freeze="as-is", time=600, **QUICK, **lists)
    assert outcomes(run) == dict.fromkeys(lists, ("slower", True))
    assert list(filter(None, starts)) == ["train.py"] * 2  # The second gives the baseline's figures.


def test_later_rounds_start_together_and_take_no_step_until_all_are_ready(slow):
    Path("train.py").write_text(SCRIPT.replace("START_S", "1"))
    run = profiler_kit.run(script="train.py", arguments="{n}", arg={"n": [1, 2]}, rounds=2, **QUICK)
    events = []
    for result in run.results:
        second = "began" + Path(run.folder, result.folder, "worker.log").read_text().split("began")[2]
        events += [(float(at), what) for what, at in re.findall(r"(began|ready|stepped) ([\d.]+)", second)]
    order = [what for _, what in sorted(events)]
    assert order.index("stepped") == 4 and order[:2] == ["began"] * 2


def test_a_trial_that_runs_out_of_time_costs_the_held_ones_no_new_start(monkeypatch):
    Path("train.py").write_text("import time\ndef step(): time.sleep(0.01)\nwhile True: step()")

    def give_one_up(group, site):
        late, other = group
        site.held += [held.HeldTrial(held._key(job, job.start()), job.new_worker(site), {}) for job in (late, other)]
        late.deadline = time.monotonic()
        site.held[0].worker.end_within(0)
        with ExitStack() as workers, pytest.raises(WorkerFailed):
            held.ask_first(late, site, workers, late.start(), m.Started)
        seen.append((held.is_held(other, site), late.starts_alone))

    seen = []
    monkeypatch.setattr(runner, "compare_group", lambda group, on: on.sites.use(lambda site: give_one_up(group, site)))
    profiler_kit.run(script="train.py", arguments="{n}", arg={"n": [1, 2]}, step_fn="step", mlflow=False)
    assert seen == [(True, False)]
