"""The tensors of a step, and the settings that trade time for memory, in this process."""

import copy
import pickle

import pytest
import torch
import torchvision
from support import toys
from support.hooked import watched
from support.program import codes
from torch import nn

from profiler_kit import Workload
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.backends.pytorch.settings import checkpointing
from profiler_kit.runtime.drivers.workload import WorkloadLoop

pytestmark = pytest.mark.usefixtures("own_settings")

WEIGHTS = 4 * 4 * (2 * 16 * 64 + 64 + 16)
ROW = 4 * 32 * 8 * 16
"""Of `toys.blocks` at a batch of 32: the bytes of its parameters, and of a block's input."""


def looped(workload, **settings):
    config = Config(model="toy", batch_size=32, **settings)
    loop = WorkloadLoop(pytorch.prepare(workload, config), batches_per_step=config.accumulate)
    loop.time(2)
    return loop


def test_the_peak_is_split_by_kind_and_module():
    memory = looped(toys.blocks(32)).read_memory().memory
    assert (memory.parameters_bytes, memory.gradients_bytes) == (WEIGHTS, WEIGHTS)
    assert memory.optimizer_bytes == 2 * WEIGHTS + 4 * 16  # And a count of steps for each tensor.
    # Each block's hidden layer and output, and the loss with its gradient.
    assert memory.activations_bytes == 4 * 5 * ROW + 8
    assert {each.name: each.activations_bytes for each in memory.modules}["2"] == 5 * ROW
    assert (memory.peak_phase, sum(memory.at_peak_bytes.values())) == ("backward", memory.peak_bytes)
    assert [name for name, _, _ in memory.phases] == ["forward", "backward", "update"]
    assert max(size for _, size in memory.series) == memory.peak_bytes
    largest = memory.tensors[0]
    assert (largest.name, largest.module, largest.count, largest.bytes) == ("relu", "*", 4, 16 * ROW)


def test_a_shared_weight_counts_once_and_a_frozen_one_has_no_gradient():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False), nn.Linear(8, 2, bias=False))
    model[1].weight = model[0].weight
    model[2].requires_grad_(False)
    memory = looped(Workload(model=model, batch=torch.randn(32, 8))).read_memory().memory
    assert (memory.parameters_bytes, memory.gradients_bytes, memory.optimizer_bytes) == (4 * 80, 4 * 64, 0)


def test_opaque_tensors_give_no_peak_rather_than_a_low_one():
    read = looped(toys.convnet(32), memory_format="mkldnn").read_memory()
    assert (read.memory.peak_bytes, read.memory.parameters_bytes) == (None, 4 * 330)
    assert "mkldnn" in read.why_incomplete


def test_checkpointing_keeps_only_the_blocks_inputs_and_changes_neither_flops_nor_training():
    first, second = toys.blocks(32), toys.blocks(32)
    second.model.load_state_dict(first.model.state_dict())
    second.batch.copy_(first.batch)
    plain, saving = looped(first), looped(second, checkpointing="on")
    assert torch.equal(first.model[0].up.weight, second.model[0].up.weight)
    assert saving.read_memory().memory.activations_bytes == 4 * ROW + 8
    effects = saving.read_back()
    assert (effects.flops_per_step, effects.observations) == (plain.read_back().flops_per_step, [])


def test_a_checkpointed_model_can_be_copied_and_saved_and_its_recipe_does_the_same():
    step = looped(toys.blocks(32), checkpointing="on").step
    twin = copy.deepcopy(step.eager)
    twin[0].down.weight.data.zero_()
    assert not torch.equal(twin(step.batch), step.eager(step.batch))
    assert b"profiler_kit" not in pickle.dumps(step.eager)
    workload = toys.blocks(32)
    exec("\n".join(step.recipe()), {"model": workload.model})
    assert looped(workload).read_memory().memory.activations_bytes == 4 * ROW + 8


def test_checkpointing_without_blocks_is_said_to_change_nothing():
    checkpointing.ran.clear()
    (found,) = looped(toys.mlp(32), checkpointing="on").read_back().observations
    assert (found.subject, "no repeated blocks" in found.reason) == ("checkpointing", True)


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [("resnet18", 8, "layer1.0"), ("densenet121", 58 + 3, "features.denseblock1.denselayer1"), ("alexnet", 0, None)],
)
def test_the_blocks_of_real_models(name, count, first):
    with torch.device("meta"):
        blocks = checkpointing.blocks_of(torchvision.models.get_model(name))
    assert (len(blocks), next(iter(blocks), None)) == (count, first)


def test_accumulating_takes_several_passes_in_one_step_and_trains_as_one_batch_does():
    first, second = toys.mlp(32), toys.mlp(32)
    second.model.load_state_dict(first.model.state_dict())
    second.batch.copy_(first.batch)
    calls = []
    second.model.register_forward_hook(lambda *_: calls.append(1))
    one, four = looped(first), looped(second, accumulate=4)
    assert (len(calls), four.recorder.latest.block.steps) == (8, 2)
    torch.testing.assert_close(first.model[0].weight, second.model[0].weight)
    effects = four.read_back()
    assert (effects.flops_per_step, effects.facts.accumulation) == (4 * one.read_back().flops_per_step, 4)


def test_a_watched_loop_has_the_tensors_and_flops_of_the_same_workload():
    (result,) = watched("keeping", keep="numbers", steps=12).results
    loop = looped(toys.blocks(32))
    memory, theirs = result.tensor_memory, loop.read_memory().memory
    assert result.flops_per_step == loop.read_back().flops_per_step
    for name in ("parameters_bytes", "gradients_bytes", "optimizer_bytes"):
        assert getattr(memory, name) == getattr(theirs, name)
    assert memory.activations_bytes == theirs.activations_bytes


@pytest.mark.parametrize(
    ("keep", "said"),
    [
        ("outputs", "a 32x8x16 tensor from add in Sequential.3"),
        ("losses", "its autograd graph"),
        ("a sum", "its autograd graph"),
        ("numbers", None),
        ("nothing", None),
        ("a while", None),
    ],
)
def test_memory_grows_only_where_the_loop_keeps_what_its_steps_make(keep, said):
    (result,) = watched("keeping", keep=keep).results
    assert ("memory_grows" in codes(result)) == bool(said)
    if said:
        message = result.findings[codes(result).index("memory_grows")].message
        assert said in message
        assert keep != "outputs" or float(message.split()[3]) == pytest.approx(ROW / 1000, rel=0.1)
