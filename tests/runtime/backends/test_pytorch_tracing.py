"""Traces that torch records here."""

import copy

import pytest
import torch
from support import toys
from support.program import codes
from torch import nn
from torch.profiler import profile, record_function
from torch.utils.checkpoint import checkpoint

from profiler_kit import analyze
from profiler_kit.runtime.backends.pytorch.tracing import module_ranges


def explained(profiler):
    profiler.export_chrome_trace("trace.json")
    return analyze("trace.json").traces[0]


def test_operator_totals_are_those_of_key_averages():
    workload = toys.convnet(4)
    optimizer = torch.optim.AdamW(workload.model.parameters())
    with profile(record_shapes=True) as profiler:
        for _ in range(3):
            workload.loss(workload.model, workload.batch).backward()
            optimizer.step()
    found = explained(profiler)
    theirs = {row.key: row for row in profiler.key_averages() if not row.key.startswith("Optimizer.")}
    assert {op.name: op.calls for op in found.operators} == {name: row.count for name, row in theirs.items()}
    expected = {name: row.self_cpu_time_total for name, row in theirs.items()}
    assert {op.name: 1000 * op.self_ms for op in found.operators} == pytest.approx(expected, abs=1)
    assert {"forward", "backward", "update"} <= found.phase_ms.keys()


def test_python_stacks_give_modules_and_a_quote_in_a_range_does_no_harm():
    workload = toys.convnet(4)
    with profile(with_stack=True) as profiler, record_function('a "quoted" \\name'):
        workload.loss(workload.model, workload.batch).backward()
    found = explained(profiler)
    convolution = next(module for module in found.modules if module.type == "Conv2d")
    assert (found.dropped_events, convolution.parent, convolution.backward_ms > 0) == (0, "Sequential_0", True)


@pytest.mark.parametrize(
    ("model", "options", "layer"),
    [
        ("resnet50", {"input_shape": "3,64,64", "batch_size": 2}, "layer2.0.conv1"),
        ("unet", {"input_shape": "3,32,32", "arg": {"width": 8}}, "encoder.0"),
        ("gpt", {"arg": {"depth": 2, "width": 64, "seq_len": 32, "vocab": 100}}, "blocks.1.qkv"),
    ],
)
def test_nearly_all_operator_time_lands_on_a_module_or_the_loss(measure, model, options, layer):
    (result,) = measure(model, trace=True, trace_steps=2, **options).results
    found = result.analysis
    modules = {module.name: module for module in found.modules}
    everything = sum(op.phase_ms.get(phase, 0) for op in found.operators for phase in ("forward", "backward"))
    named = sum(module.forward_ms + module.backward_ms for module in found.modules if module.parent is None)
    assert named + sum(found.unattributed_ms.values()) == pytest.approx(everything, rel=1e-4)
    assert named >= 0.95 * everything
    assert min(min(modules[name].forward_ms, modules[name].backward_ms) for name in (layer, "(loss)")) > 0
    assert (found.steps, found.memory.peak_bytes > 0) == (2, True)
    assert analyze(result.trace).traces[0].tracing_slowdown == pytest.approx(found.step_ms / result.step_ms.median)


def test_a_slow_backward_is_charged_to_the_layer_that_made_it(measure):
    (result,) = measure(":slow_backward", trace=True).results
    slow = [module.name for module in result.analysis.modules if module.backward_ms >= 3 * 50]
    assert slow == ["Sequential", "3"]


def test_layout_copies_and_casts_are_told_apart(measure):
    plain, mixed = measure(":convnet", channels_last=True, precision="fp32,bf16", trace=True, numerics=False).results
    kinds = [{kind.kind for kind in result.analysis.kinds} for result in (plain, mixed)]
    assert "layout copies" in kinds[0] and "dtype casts" in kinds[1]


def test_a_comparison_says_why(measure):
    run = measure(":slow_backward", arg={"ms": [50, 0]}, trace=True)
    moved = run.results[1].comparison.why[0]
    assert moved.name.endswith("backward") and moved.ms < -40


def test_module_ranges_change_nothing_that_the_model_computes():
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    model, x = Checkpointed(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2)), torch.randn(3, 4)
    plain = copy.deepcopy(model)
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    plain(x).sum().backward()
    with profile() as profiler, module_ranges(nn.ModuleList([model, layer])):
        model(x).sum().backward()
        with torch.no_grad():
            layer(torch.randn(2, 3, 8))
    assert torch.equal(model[0].weight.grad, plain[0].weight.grad)
    assert "aten::_transformer_encoder_layer_fwd" in {op.name for op in explained(profiler).operators}
    assert not nn.modules.module._global_forward_hooks


@pytest.mark.parametrize("breaks", [False, True])
def test_graph_breaks_show_in_a_real_trace(breaks):
    def function(x):
        x = x.sin()
        if breaks:
            torch._dynamo.graph_break()
        return x.cos()

    torch._dynamo.reset()
    compiled = torch.compile(function, backend="eager")
    compiled(torch.ones(2))
    with profile() as profiler:
        compiled(torch.ones(2))
    torch._dynamo.utils.counters.clear()
    assert ("graph_breaks" in codes(explained(profiler))) == breaks
