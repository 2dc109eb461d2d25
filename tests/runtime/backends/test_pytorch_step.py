"""The PyTorch step, in this process."""

import copy
import dataclasses

import pytest
import torch
from support import toys
from torch import nn
from torch.nn import functional as F

from profiler_kit import Workload
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.drivers.workload import WorkloadLoop

pytestmark = pytest.mark.usefixtures("own_settings")


def prepare(workload, **settings):
    return pytorch.prepare(workload, Config(model="toy", **settings))


def effects(workload, **settings):
    step = prepare(workload, **settings)
    WorkloadLoop(step).time(1)
    return step.read_back()


def test_the_step_trains_exactly_as_a_plain_loop_does():
    model, batch = nn.Linear(8, 4), 10 * torch.randn(4, 8)
    plain = copy.deepcopy(model)
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
    for _ in range(3):
        plain(batch).square().mean().backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    workload = Workload(
        model=model,
        batch=batch,
        loss=lambda model, batch: model(batch).square().mean(),
        optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.1),
        clip_grad_norm=0.5,
    )
    WorkloadLoop(prepare(workload)).time(3)
    assert torch.equal(model.weight, plain.weight)


@pytest.mark.parametrize("slow", ["forward", "backward", "update"])
def test_time_lands_in_the_phase_that_spent_it(slow):
    block = WorkloadLoop(prepare(toys.sleeper(4, **{f"{slow}_ms": 30}))).time(3).block
    least = {phase: min(times) for phase, times in block.phase_ms.items()}
    assert [phase for phase, ms in least.items() if ms >= 30] == [slow]


@pytest.mark.parametrize("optimizer", ["sgd", "adamw-fused"])
def test_a_skipped_update_is_one_that_moved_no_weight(optimizer):
    workload = toys.convnet(4, loss_scale=100)
    loop, seen = WorkloadLoop(prepare(workload, precision="fp16", optimizer=optimizer)), set()
    for _ in range(12):
        before = workload.model[0].weight.clone()
        skipped = bool(loop.time(1).block.skipped)
        assert skipped == torch.equal(before, workload.model[0].weight)
        seen.add(skipped)
    assert seen == {True, False}


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_a_workloads_own_optimizer_trains_the_same_when_fused(layout):
    weights = []
    for optimizer in (None, "fused"):
        torch.manual_seed(0)
        workload = toys.convnet(4)
        workload = dataclasses.replace(workload, optimizer=lambda each: torch.optim.SGD(each, 0.3, momentum=0.9))
        step = prepare(workload, optimizer=optimizer, memory_format=layout)
        WorkloadLoop(step).time(3)
        weights.append(workload.model[0].weight)
    assert step.read_back().applied["fused"] and "optimizer = torch.optim.SGD(..., fused=True)" in step.recipe()
    torch.testing.assert_close(*weights)


def test_warm_up_outlasts_the_scalers_first_skips():
    loop = WorkloadLoop(prepare(toys.convnet(4, loss_scale=100), precision="fp16"))
    assert loop.warm_up(None).skipped_updates > 0
    assert loop.time(3).block.skipped == []


@pytest.mark.parametrize(
    ("precision", "dtype", "weights"),
    [
        ("fp32", "float32", torch.float32),
        ("bf16", "bfloat16", torch.float32),
        ("fp16", "float16", torch.float32),
        ("bf16-true", "bfloat16", torch.bfloat16),
        ("fp16-true", "float16", torch.float16),
    ],
)
def test_precisions_take_effect(precision, dtype, weights):
    workload = toys.convnet(4)
    found = effects(workload, precision=precision)
    assert (list(found.applied["dtypes"]), workload.model[0].weight.dtype, found.observations) == ([dtype], weights, [])


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.image, self.volume = nn.Conv1d(3, 4, 3), nn.Conv2d(3, 4, 3), nn.Conv3d(3, 4, 3)
        self.words = nn.Embedding(9, 4)

    def forward(self, line, image, volume, words):
        return self.line(line), self.image(image), self.volume(volume), self.words(words)


def test_layout_and_dtype_go_by_each_tensors_rank_and_kind():
    batch = (*(torch.randn(4, 3, *[5] * rank) for rank in (1, 2, 3)), torch.randint(9, (4, 5)))
    step = prepare(Workload(model=Mixed(), batch=batch), memory_format="channels_last", precision="bf16-true")
    assert [tensor.dtype for tensor in step.batch] == [torch.bfloat16] * 3 + [torch.int64]
    for tensors in (step.batch, [layer.weight for layer in step.eager.children()]):
        assert [tensor.is_contiguous() for tensor in tensors] == [True, False, False, True]
    WorkloadLoop(step).time(1)
    assert step.read_back().observations == []


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"memory_format": "channels_last"}, "no convolution"),
        ({"set": {"cudnn.benchmark": True}}, "NVIDIA GPUs only"),
        ({"inference": True, "optimizer": "adam"}, "no update"),
    ],
)
def test_a_setting_that_changed_nothing_is_named(settings, said):
    (finding,) = effects(toys.mlp(4), **settings).observations
    assert (finding.kind, said in finding.reason) == ("setting_had_no_effect", True)


def test_a_model_that_opts_out_of_autocast_is_not_reported_as_bf16():
    def loss(model, batch):
        with torch.autocast("cpu", enabled=False):
            return model(batch).mean()

    (finding,) = effects(
        Workload(model=nn.Linear(8, 4), batch=torch.randn(4, 8), loss=loss), precision="bf16"
    ).observations
    assert "ran in float32" in finding.reason


@pytest.mark.parametrize("wrap", [toys.Heads, dict])
def test_the_default_loss_trains_every_head(wrap):
    model = toys.TwoHeads(wrap)
    before = copy.deepcopy(model)
    WorkloadLoop(prepare(Workload(model=model, batch=torch.randn(4, 4)))).time(1)
    assert not any(map(torch.equal, model.parameters(), before.parameters()))


def test_inference_runs_in_eval_mode_without_gradients():
    seen = []
    model = nn.Sequential(nn.Linear(2, 2), toys.Calls(lambda x: seen.append((model.training, x.requires_grad))))
    block = WorkloadLoop(prepare(Workload(model=model, batch=torch.randn(4, 2)), inference=True)).time(1).block
    assert (seen, list(block.phase_ms)) == ([(False, False)], ["forward"])


def test_attention_flops():
    def loss(model, batch):
        x = model(batch)
        return F.scaled_dot_product_attention(x, x, x).mean()

    def count(**settings):
        workload = Workload(model=nn.LayerNorm(64), batch=torch.randn(1, 12, 64, 64), loss=loss)
        return effects(workload, batch_size=1, **settings).flops_per_step

    assert (count(inference=True), count()) == (12_582_912, 3 * 12_582_912)


@pytest.mark.parametrize("groups", [1, 8])
def test_convolution_flops_cover_backward_and_groups(groups):
    model = nn.Sequential(nn.BatchNorm2d(8), nn.Conv2d(8, 16, 3, padding=1, groups=groups))
    forward = 2 * (4 * 16 * 6 * 6) * (9 * 8 // groups)
    assert effects(Workload(model=model, batch=torch.randn(4, 8, 6, 6))).flops_per_step == 3 * forward


def test_an_operator_without_a_formula_is_named():
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(lambda x: torch.fft.rfft(x).abs()))
    assert "aten::_fft_r2c" in effects(Workload(model=model, batch=torch.randn(4, 8))).flops_left_out


@pytest.mark.parametrize(
    "settings",
    [
        {"precision": "fp16", "memory_format": "channels_last", "optimizer": "adamw-fused"},
        {"precision": "bf16-true", "set": {"matmul_precision": "high"}},
        {"memory_format": "mkldnn", "inference": True},
    ],
)
def test_the_recipe_runs_and_applies_the_config(settings):
    lines = prepare(toys.convnet(4), **settings).recipe()
    own, seen = toys.convnet(4), []
    own.model[2].register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0]))
    names = {"torch": torch, "model": own.model, "criterion": F.cross_entropy}
    exec("\n".join([*lines, "model(inputs)"]), names | dict(zip(("inputs", "targets"), own.batch, strict=True)))
    if settings.get("inference"):
        assert seen[0].is_mkldnn
    else:
        assert seen[0].dtype != torch.float32
        assert seen[0].is_contiguous() == ("memory_format" not in settings)
