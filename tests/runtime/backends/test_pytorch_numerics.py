import copy

import pytest
import torch
from same_training import in_process
from support import toys
from torch import nn

from profiler_kit import Workload
from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch.settings import for_workloads
from profiler_kit.runtime.worker import builders

SMALL = {
    "mobilenet_v2": {"input_shape": (3, 64, 64)},  # Its fresh BatchNorm statistics hide a zeroed layer.
    "squeezenet1_0": {"input_shape": (3, 64, 64)},  # Its dropout mask follows the layout.
    "unet": {"input_shape": (3, 16, 16), "args": {"width": 8, "levels": 2}},
    "gpt": {"args": {"depth": 2, "width": 32, "seq_len": 16, "vocab": 64}},
}


pytestmark = pytest.mark.usefixtures("own_settings")


def check(workload, **settings):
    return in_process.check(lambda: copy.deepcopy(workload), Config(model="toy", **settings))


@pytest.mark.parametrize("variant", [{"precision": "bf16"}, {"memory_format": "channels_last"}], ids=str)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", SMALL)
def test_sound_variants_pass_and_a_zeroed_first_layer_does_not(name, inference, variant):
    config, source = Config(model=name, inference=inference, **SMALL[name], **variant), catalog.source_of(name)

    def build():
        return builders.build(builders.find_builder(source), source, config)

    assert (found := in_process.check(build, config)).ok is True, found
    assert in_process.check(build, config, zeroed=True).ok is False


def test_a_fault_in_backward_alone_is_caught():
    def halve_the_gradient(x):
        return x if x.dtype == torch.float32 else 0.1 * x + 0.9 * x.detach()

    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), toys.Calls(halve_the_gradient))
    found = check(Workload(model=model, batch=torch.randn(8, 32)), precision="bf16")
    assert (found.ok, "step: gradients off" in found.message) == (False, True)


def test_fp16_that_overflows_is_caught():
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(lambda x: x * 1e6), nn.Linear(8, 8))
    found = check(Workload(model=model, batch=torch.randn(4, 8)), precision="fp16")
    assert (found.ok, "not finite" in found.message) == (False, True)


def test_says_so_where_it_cannot_tell():
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(lambda x: torch.sin(1e4 * x)))
    found = check(Workload(model=model, batch=torch.randn(4, 8)), precision="bf16")
    assert (found.ok, "Rounding" in found.message) == (None, True)


def test_noise_in_the_model_is_drawn_alike():
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(lambda x: x + torch.randn_like(x)))
    assert check(Workload(model=model, batch=torch.randn(4, 8)), precision="bf16").ok is True


@pytest.mark.parametrize("by_recipe", [False, True])
def test_checkpointing_counts_each_batch_once(by_recipe):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()) for _ in range(2)))
    plain, config, batch = copy.deepcopy(model), Config(model="toy", checkpointing="on"), torch.randn(8, 4)
    if by_recipe:
        exec("\n".join(for_workloads.lines(config, model)), {"model": model})
    else:
        for_workloads.convert(model, config)
    for each in (plain, model):
        each(batch).square().sum().backward()
    assert "forward" in vars(model[0])
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(model[0][0].weight.grad, plain[0][0].weight.grad)
