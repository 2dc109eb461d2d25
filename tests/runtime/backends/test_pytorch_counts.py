"""Samples, tokens, FLOPs and parameters of loops whose steps differ, against arithmetic and torch's own counter."""

import copy
import random
from pathlib import Path

import pytest
import torch
from support.hooked import follow_loop
from support.program import codes
from torch import nn
from torch.utils.data import DataLoader

import profiler_kit
from profiler_kit.runtime.backends.pytorch.operator_counts import OperatorCounts
from profiler_kit.runtime.backends.pytorch.padding import count_padding
from profiler_kit.runtime.drivers.flop_fit import FlopFit, terms_of
from profiler_kit.runtime.drivers.inputs import Inputs

PLAN = {"peak_flops": 1e15, "peak_bandwidth": 1e12}
WIDTH = 8


def watch(loop, **arguments):
    return follow_loop(loop, PLAN, **arguments).run.results[0]


class Text(nn.Module):
    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed, self.out = nn.Embedding(20, WIDTH, padding_idx), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, ids, attention_mask=None, layers=1):
        x = self.embed(ids)
        for _ in range(layers):
            x = self.out(x)
        return (x @ x.transpose(1, 2)).mean()


def text_flops(batch, length, layers=1):
    return 6 * batch * length * WIDTH * (layers * WIDTH + length)


def of_lengths(lengths, layers=(1,)):
    model = Text()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for step, length in enumerate(lengths):
        model(torch.ones(2, length, dtype=torch.long), layers=layers[step % len(layers)]).backward()
        optimizer.step()


def test_after_the_inputs_grow_flops_and_tensors_are_not_those_of_the_early_steps():
    result = watch(of_lengths, lengths=[4] * 20 + [40] * 100)
    late = result.timed_steps - 14
    assert result.flops_per_step == round((14 * text_flops(2, 4) + late * text_flops(2, 40)) / result.timed_steps)
    assert (result.input_shapes, result.largest_input_shapes) == ([[2, 4]], [[2, 40]])
    assert result.tensor_memory.peak_bytes > 4 * 2 * 40 * 40 and not result.unavailable


def test_sequences_of_any_length_get_their_mean_flops_from_a_few_counts():
    lengths = random.Random(0).choices(range(4, 100), k=300)
    result = watch(of_lengths, lengths=lengths)
    assert result.flops_per_step == pytest.approx(sum(text_flops(2, each) for each in lengths) / 300, rel=0.03)
    assert result.timed_steps > 280


def test_steps_that_no_count_covers_give_no_flops_and_say_which_step_the_tensors_are_of():
    result = watch(of_lengths, lengths=[4] * 30 + [40] * 3)
    assert (result.flops_per_step, result.mfu) == (None, None)
    assert "steps differ" in result.unavailable["mfu"] and "given 2x4." in result.unavailable["tensor_memory"]


def test_work_in_every_fifth_step_is_in_the_mean_though_no_shape_shows_it():
    result = watch(of_lengths, lengths=[4] * 306, layers=(1, 1, 1, 1, 9))
    assert result.flops_per_step == round((4 * text_flops(2, 4) + text_flops(2, 4, 9)) / 5)


def test_counts_that_contradict_each_other_give_no_estimate():
    fit, terms = FlopFit(), terms_of(Inputs((("model", 0, ((2, 4),)),)), 2)
    fit.add(terms, 100)
    assert fit.estimate(terms_of(Inputs((("model", 0, ((1, 4),)),)), 1)) == pytest.approx(50)
    fit.add(terms, 150)
    assert fit.estimate(terms) is None


def passes(how):
    model, batches = Text(), torch.randint(20, (60, 3, 5)).unbind()
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    if how.startswith("closure"):
        optimizer = torch.optim.LBFGS(model.parameters(), lr=1e-3, max_iter=3)
    for ids, more in zip(batches[:12], batches[12:], strict=False):

        def closure(ids=ids, more=more):
            model.zero_grad()
            for each in DataLoader(torch.cat([ids, more]), 3) if how == "closure over a loader" else [ids.clone()]:
                (loss := model(each)).backward()
            return loss

        if how.startswith("closure"):
            optimizer.step(closure)
            continue
        model(batches[0] if how == "benchmark" else ids).backward()
        if how == "zeroed":
            optimizer.zero_grad()
        model({"same": ids, "zeroed": ids.clone(), "accumulated": more, "benchmark": batches[0]}[how]).backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("how", "batches"),
    [("closure", 1), ("closure over a loader", 2), ("same", 1), ("zeroed", 1), ("accumulated", 2), ("benchmark", 2)],
)
def test_a_batch_counts_once_however_many_passes_it_gets(how, batches):
    result = watch(passes, how=how)
    assert (result.samples_per_step, result.tokens_per_step) == (3 * batches, 15 * batches)


class WithAverage(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = Text()
        self.average = copy.deepcopy(self.net)

    def forward(self, ids, attention_mask):
        return self.net(ids)


def padded():
    model = WithAverage()
    model.net.out.requires_grad_(False)
    optimizer = torch.optim.RMSprop(model.net.parameters())
    mask = (torch.arange(50) < torch.tensor([[10], [20]])).long()
    for step in range(30):
        model.net.out.requires_grad_(step > 20)
        model(mask + 1, attention_mask=mask).backward()
        optimizer.step()


def test_real_tokens_and_trained_parameters_stand_beside_the_whole():
    result = watch(padded)
    assert (result.tokens_per_step, result.real_tokens_per_step) == (100, 30)
    assert result.real_tokens_per_s == pytest.approx(0.3 * result.tokens_per_s)
    assert (result.parameters, result.trained_parameters) == (2 * (160 + 64), 160 + 64)
    finding = result.findings[codes(result).index("padding")]
    assert "70% of the tokens" in finding.message and "spare 60%" in finding.message
    assert finding.file.endswith("test_pytorch_counts.py") and finding.line == padded.__code__.co_firstlineno + 7


IDS = torch.tensor([[1, 5, 6, 7, 0, 0], [1, 8, 0, 9, 2, 0]])
PADS = torch.tensor([[0, 0, 0, 0, 1, 1], [0, 0, 0, 0, 0, 1]]).bool()
PROMPT = torch.arange(6).expand(2, 6) < 2


@pytest.mark.parametrize(
    ("padding_id", "marks", "counts"),
    [
        (None, {"attention_mask": (~PADS).long()}, [3, 2, 1]),
        (None, {"src_key_padding_mask": PADS}, [3, 2, 1]),
        (None, {"1": ~PADS}, [3, 2, 1]),
        (None, {"labels": IDS.masked_fill(PADS | PROMPT, -100)}, [3, 2, 1]),
        (0, {}, [3, 2, 1]),
        (None, {"labels": IDS.masked_fill(PROMPT, -100)}, [0, 0, 0]),
        (None, {"position_ids": torch.arange(6).expand(2, 6)}, [0, 0, 0]),
        (None, {}, [0, 0, 0]),
    ],
)
def test_padding_is_counted_only_where_it_is_sure(padding_id, marks, counts):
    assert count_padding(IDS, 0, padding_id, marks).tolist() == counts
    assert count_padding(IDS.T, 1, padding_id, marks).tolist() == counts


def test_each_row_of_a_grouped_product_meets_one_expert():
    rows, experts = torch.ones(32, 8, requires_grad=True), torch.ones(4, 8, 16, requires_grad=True)
    with OperatorCounts() as counts:
        output = torch._grouped_mm(rows, experts, torch.tensor([8, 16, 24, 32], dtype=torch.int32))
        output.backward(torch.ones_like(output))
    assert (counts.flops, counts.left_out) == (6 * 32 * 8 * 16, set())


@pytest.mark.slow
def test_a_trial_counts_more_steps_after_its_timed_ones_and_has_its_workers_memory():
    Path("train.py").write_text("""
import torch
model = torch.nn.Linear(8, 8, bias=False)
optimizer = torch.optim.SGD(model.parameters(), 0.0)
for x in torch.utils.data.DataLoader([torch.ones(n, 8) for n in (10, 20, 60)] * 1000, num_workers=1):
    model(x).sum().backward()
    optimizer.step()
""")
    options = {"steps": 6, "rounds": 1, "mlflow": False, "trace": False, "peak_flops": "1T", "peak_bandwidth": "1T"}
    (result,) = profiler_kit.run(script="train.py", **options).results
    assert (result.flops_per_step, result.largest_input_shapes) == (4 * 30 * 8 * 8, [[1, 60, 8]])
    assert result.trained_parameters == 64 and 0 < result.workers_memory_bytes < result.peak_memory_bytes
