"""Real loops with known mistakes: each is found at its line, and looking for it changes nothing."""

import gc
import linecache
import time

import pytest
import torch
from support.hooked import follow_loop, in_new_process
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.data import DataLoader, TensorDataset

from profiler_kit.core.measurement import EMPTY_CACHE, GC_COLLECT
from profiler_kit.runtime.backends.pytorch.mistakes.attention import AttentionFinder
from profiler_kit.runtime.backends.pytorch.script_counts import ScriptCounts

LENGTH, WIDTH = 128, 8
PLAN = {"peak_flops": 1e12, "peak_bandwidth": 1e11}


class Net(nn.Module):
    def __init__(self, by_hand):
        super().__init__()
        self.layers, self.by_hand = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))), by_hand

    def forward(self, x):
        x = self.layers(x)[:, None]
        if not self.by_hand:
            return scaled_dot_product_attention(x, x, x).mean()
        weights = (x @ x.transpose(-1, -2) / 3).softmax(-1)
        return (weights @ x).mean()


class SlowToFree:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(0.02)


def train(careless):
    torch.manual_seed(0)
    gc.freeze()  # So that a collection takes only the time that it is given.
    torch.autograd.set_detect_anomaly(careless)
    torch.use_deterministic_algorithms(careless)
    model, data = Net(by_hand=careless), TensorDataset(torch.randn(24, LENGTH, WIDTH))
    weights = [{"params": [each]} for each in model.parameters()] if careless else model.parameters()
    optimizer = torch.optim.Adam(weights)
    loader = DataLoader(data, 2, shuffle=True, num_workers=int(careless))
    for (x,) in loader:
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
        if careless:
            SlowToFree()
            gc.collect()
            torch.cuda.empty_cache()
    model.eval()
    with torch.set_grad_enabled(careless):
        for (x,) in DataLoader(data, 6):
            float(model(x).detach())
    return [each.tolist() for each in model.parameters()], torch.rand(1).item()


@pytest.fixture(scope="module")
def careless(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("careless"))
        return follow_loop(train, PLAN, careless=True)


def source(place):
    return linecache.getline(__file__, place.line).encode()[place.column : place.end_column].decode()


def test_each_mistake_is_found_at_its_call(careless):
    facts = careless.run.results[0].facts
    found = facts.mistakes
    assert source(found.anomaly_detection.place) == "torch.autograd.set_detect_anomaly(careless)"
    assert source(found.deterministic_at) == "torch.use_deterministic_algorithms(careless)" and found.fills_new_tensors
    assert source(found.written_attention.place) == "(x @ x.transpose(-1, -2) / 3).softmax(-1)"
    assert source(found.parameter_groups.place) == "torch.optim.Adam(weights)"
    assert source(found.validation_pass.place) == "model(x)"
    assert source(facts.loader.loader_made_at).startswith("DataLoader(data, 2")


def test_what_each_costs_is_measured(careless):
    (result,) = careless.run.results
    found = result.facts.mistakes
    assert min(found.anomaly_detection.stacks_ms, found.anomaly_detection.checks_ms) > 0
    assert found.anomaly_detection.checks > 12
    assert found.written_attention.calls == 1 and found.written_attention.kernel_ms > 0
    assert (found.parameter_groups.groups, found.parameter_groups.distinct) == (12, 1)
    assert found.validation_pass.graph_bytes >= 6 * LENGTH * LENGTH * 4
    calls = [call for block in result.trials[0].blocks for call in block.calls]
    assert {(call.function, source(call.place)) for call in calls} == {
        (GC_COLLECT, "gc.collect()"),
        (EMPTY_CACHE, "torch.cuda.empty_cache()"),
    }
    collections = [call for call in calls if call.function == GC_COLLECT]
    assert sum(call.count for call in collections) == result.timed_steps
    assert sum(call.ms for call in collections) >= 20 * result.timed_steps
    assert "gc_in_loop" in [each.code for each in result.findings]


def test_the_search_leaves_the_weights_and_the_random_numbers_as_they_would_be(careless):
    assert careless.returned == in_new_process(train, True)


def test_a_careful_loop_has_none():
    (result,) = follow_loop(train, PLAN, careless=False).run.results
    found = result.facts.mistakes
    assert found == type(found)(validation_pass=found.validation_pass) and found.validation_pass.graph_bytes is None
    assert not any(block.calls for block in result.trials[0].blocks)


def in_a_context():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    compiled = torch.compile(model, backend="eager")
    for step in range(9):
        with torch.autograd.detect_anomaly():
            try:
                (compiled(torch.zeros(1, 1)) * 0 + (step != 7)).sqrt().sum().backward()
            except RuntimeError as error:
                caught = str(error)
        optimizer.step()
    return caught


def with_lightning():
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(1, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, detect_anomaly=True, **quiet)
    trainer.fit(Module(), DataLoader(torch.ones(8, 1)))


def test_anomaly_detection_in_a_context_is_found_and_still_raises():
    run, caught, *_ = follow_loop(in_a_context, PLAN)
    place = run.results[0].facts.mistakes.anomaly_detection.place
    assert linecache.getline(__file__, place.line).strip() == "with torch.autograd.detect_anomaly():"
    assert "nan values" in caught and not run.results[0].flops_left_out


@pytest.mark.slow
def test_lightnings_option_is_the_place_and_not_fit():
    found = follow_loop(with_lightning, PLAN).run.results[0].facts.mistakes
    assert source(found.anomaly_detection.place) == "detect_anomaly=True"


X, MASK = torch.ones(2, 2, 6, 4, requires_grad=True), torch.ones(6, 6, dtype=torch.bool).triu(1)
LAYER = nn.MultiheadAttention(4, 2)


def scores():
    return X @ X.transpose(-1, -2)


@pytest.mark.parametrize(
    ("attend", "expected"),
    [
        (lambda: scores().masked_fill(MASK, -1e9).softmax(-1) @ X, (1, None)),
        (lambda: torch.einsum("bhij,bhjd->bhid", torch.einsum("bhid,bhjd->bhij", X, X).softmax(-1), X), (1, None)),
        (lambda: LAYER(X[0], X[0], X[0]), (1, "torch")),
        (lambda: LAYER(X[0], X[0], X[0], need_weights=False), None),
        (lambda: scaled_dot_product_attention(X, X, X, dropout_p=0.5), None),
        (lambda: scores().softmax(-1), None),
        (lambda: scores().softmax(-2) @ X, None),
        (lambda: scores().tanh().softmax(-1) @ X, None),
        (lambda: (scores() + torch.ones(6, 6, requires_grad=True)).softmax(-1) @ X, None),
        (lambda: nn.functional.dropout(scores().softmax(-1)) @ X, None),
    ],
)
def test_only_what_the_kernel_can_do_is_hand_written_attention(attend, expected):
    finder, counts = AttentionFinder(), ScriptCounts()
    counts.on_operator = finder.see
    with counts:
        attend()
    found = finder.found()
    assert counts.error is None and (found and (found.calls, found.library)) == expected
