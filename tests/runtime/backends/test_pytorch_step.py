"""The PyTorch step, in this process."""

import copy
import ctypes
import dataclasses
from collections import namedtuple

import pytest
import torch
from support import toys
from torch import nn
from torch.nn import functional as F

from profiler_kit import Workload
from profiler_kit.core.config import Config
from profiler_kit.core.facts import WithoutGradient
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.drivers.feeder import Feeder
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
    assert step.read_back().facts.fused and "optimizer = torch.optim.SGD(..., fused=True)" in step.recipe()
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
    assert (list(found.facts.operators.dtypes), workload.model[0].weight.dtype, found.observations) == (
        [dtype],
        weights,
        [],
    )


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


class _Policy(nn.Module):
    def __init__(self, hidden=False):
        super().__init__()
        self.actor, self.critic, self.hidden = nn.Linear(8, 30), nn.Linear(8, 1), hidden

    def forward(self, x):
        actions = torch.distributions.Categorical(logits=self.actor(x))
        return (lambda: actions) if self.hidden else actions, self.critic(x)


def test_tensors_within_other_objects_are_trained_and_what_is_not_trained_is_named():
    found = effects(Workload(model=_Policy(), batch=torch.randn(4, 8)))
    assert (found.flops_per_step, found.facts.without_gradient) == (2 * 2 * 4 * 8 * 31, None)
    idle = effects(Workload(model=_Policy(hidden=True), batch=torch.randn(4, 8))).facts.without_gradient
    assert idle == WithoutGradient(pytest.approx(30 / 31), ["actor.weight", "actor.bias"], count=2)


@pytest.mark.parametrize(
    ("model", "batch", "flops"),
    [
        (nn.LSTM(3, 5, bidirectional=True), torch.randn(7, 4, 3), 2 * 2 * 28 * 4 * 5 * 8),
        (nn.GRU(3, 5), nn.utils.rnn.pack_sequence([torch.randn(n, 3) for n in (4, 3, 2, 1)]), 2 * 10 * 3 * 5 * 8),
        (nn.Bilinear(3, 5, 7), (torch.randn(4, 3), torch.randn(4, 5)), 2 * 4 * 3 * 5 * 7),
    ],
    ids=["lstm", "packed", "bilinear"],
)
def test_flops_of_recurrent_and_bilinear_layers(model, batch, flops):
    found = effects(Workload(model=model, batch=batch), inference=True)
    assert (found.flops_per_step, found.flops_left_out) == (flops, [])


@pytest.mark.parametrize(
    ("operator", "name"),
    [
        (lambda x: torch.cdist(x, x, p=1), "_cdist_forward"),
        (lambda x: torch.linalg.inv(x @ x.T + torch.eye(4)), "linalg_inv_ex"),
        (lambda x: torch.sparse.mm(torch.eye(4).to_sparse(), x), "addmm"),
    ],
)
def test_an_operator_that_is_neither_counted_nor_cheap_is_named(operator, name):
    found = effects(Workload(model=nn.Sequential(nn.Linear(8, 8), toys.Calls(operator)), batch=torch.randn(4, 8)))
    assert any(name in each for each in found.flops_left_out)


@pytest.mark.parametrize("foreign", [True, False])
def test_a_kernel_that_bypasses_torchs_operators_is_named_by_its_line(foreign):
    def copy_of(x):
        out, _ = torch.empty_like(x), torch.zeros_like(torch.empty(3))
        if foreign:
            ctypes.memmove(out.data_ptr(), x.data_ptr(), x.nbytes)
        else:
            out[:2], out[2:] = x[:2], x[2:]
        return out.view(-1).sin()

    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(copy_of))
    named = f"a custom kernel (test_pytorch_step.py:{copy_of.__code__.co_firstlineno + 1})"
    assert effects(Workload(model=model, batch=torch.randn(4, 8)), inference=True).flops_left_out == [named] * foreign


def test_the_flops_are_divided_by_the_kind_of_operator():
    model = nn.Sequential(nn.Conv1d(1, 1, 1), nn.Linear(9, 9))
    found = effects(Workload(model=model, batch=torch.randn(4, 1, 9)), inference=True)
    assert found.facts.operators.flop_shares == {"float32": {"convolutions": 0.1, "products": 0.9}}


def test_a_named_tuple_whose_fields_are_the_models_arguments_is_still_spread():
    batch = namedtuple("Pair", "left right")(torch.randn(4, 3), torch.randn(4, 5))
    assert effects(Workload(model=nn.Bilinear(3, 5, 7), batch=batch), inference=True).flops_per_step == 840


def test_an_optimizer_that_takes_a_closure_has_its_passes_in_their_phases():
    workload = dataclasses.replace(
        toys.sleeper(4, forward_ms=5, backward_ms=10), optimizer=lambda weights: torch.optim.LBFGS(weights, max_iter=3)
    )
    loop = WorkloadLoop(prepare(workload))
    block = loop.time(1).block
    assert block.steps == 1 and block.phase_ms["forward"][0] >= 10 and block.phase_ms["backward"][0] >= 20
    assert (loop.read_back().flops_per_step, "LBFGS" in loop.read_back().why_no_flops) == (None, True)


def test_batches_of_other_lengths_give_their_mean_flops_and_their_largest_memory():
    feeder = Feeder([torch.randn(4, length, 8) for length in (1, 9, 50)], 4)
    loop = WorkloadLoop(prepare(Workload(model=nn.Linear(8, 8), batch=feeder.first)), feeder=feeder)
    loop.time(2)
    assert loop.read_back().flops_per_step == 2 * 2 * 4 * 20 * 64
    assert loop.read_memory().memory.activations_bytes == 4 * 4 * 50 * 8 + 8
