"""A script's compiled code is counted without ever running eagerly."""

import pytest
import torch
from support.hooked import follow_loop
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.slow

GIVEN_PEAK = {"peak_flops": 1e15, "peak_bandwidth": 1e12}

CONVOLUTION, LINEAR, ATTENTION, HEAD = 2 * 256 * 27, 2 * 256 * 4, 2 * 2 * 256 * 4, 2 * 256 * 2
FLOPS = 2 * CONVOLUTION + 3 * LINEAR + 3 * ATTENTION + 2 * HEAD
"""Backward takes a product for each operand that needs a gradient. What the checkpoint runs again is left out."""


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.linear = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 4)

    def forward(self, x):
        x = self.norm(self.conv(x))
        torch._dynamo.graph_break()
        x = checkpoint(self.linear, x, use_reentrant=False)
        return nn.functional.scaled_dot_product_attention(x, x, x).view(len(x), -1)


def training(backend):
    """Gives how many compiled graphs ran, and how many batches the norm has seen."""
    torch.manual_seed(0)
    model, compiled_calls = Net(), []

    def counting(graph, inputs):
        compiled = torch._dynamo.lookup_backend(backend)(graph, inputs)
        return lambda *inputs: (compiled_calls.append(1), compiled(*inputs))[1]

    call = torch.compile(model, backend=counting)
    optimizer, head = torch.optim.SGD(model.parameters(), lr=0.01), torch.randn(64, 2)
    for _ in range(10):
        output = call(torch.randn(4, 3, 6, 6))
        (output @ head).square().mean().backward()
        optimizer.step()
    return len(compiled_calls), model.norm.num_batches_tracked.item()


@pytest.mark.parametrize("backend", ["aot_eager", "eager"])
def test_every_step_runs_compiled_and_has_the_flops_of_the_eager_one(backend):
    watched = follow_loop(training, GIVEN_PEAK, settings={"optimizer": "fused"}, backend=backend)
    (result,) = watched.run.results
    assert (*watched.returned, result.applied["graphs"]) == (2 * 10, 10, 2)
    assert (result.flops_per_step, result.flops_left_out) == (FLOPS, [])
    assert result.applied["flop_shares"]["float32"]["convolutions"] == pytest.approx(2 * CONVOLUTION / FLOPS)


def flexing():
    def without_scores(graph, inputs):
        return lambda *inputs: (torch.ones(1, 1, 1, 16).expand_as(x),)

    model, x = nn.Linear(16, 16), torch.ones(1, 1, 1, 16).expand(1, 1, 1 << 23, 16)
    attend = torch.compile(lambda x: flex_attention(x, x, x), backend=without_scores)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    model.forward = lambda x, run=model.forward: run(attend(x)[..., :4, :])
    for _ in range(8):
        model(x).sum().backward()
        optimizer.step()


def test_attention_whose_scores_would_fit_no_memory_does_not_end_the_training():
    (result,) = follow_loop(flexing, GIVEN_PEAK, settings={"precision": "bf16"}).run.results
    assert result.status == "ok" and any("flex_attention" in each for each in result.flops_left_out)
