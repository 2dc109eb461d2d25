from types import SimpleNamespace

import pytest
import torch
from support import toys
from support.loops import in_new_process
from torch import nn

from profiler_kit import Workload
from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.backends.pytorch.hooks.first_step import FirstStep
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
    return pytorch.check_numerics(lambda _: workload, Config(model="toy", **settings), lambda: None)


@pytest.mark.parametrize("variant", [{"precision": "bf16"}, {"memory_format": "channels_last"}], ids=str)
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("name", SMALL)
def test_sound_variants_pass_and_a_zeroed_first_layer_does_not(name, inference, variant, monkeypatch):
    config, source = Config(model=name, inference=inference, **SMALL[name], **variant), catalog.source_of(name)

    def verdict():
        return pytorch.check_numerics(
            lambda _: builders.build(builders.find_builder(source), source, config), config, lambda: None
        )

    def zeroing(model, config, real=for_workloads.convert):
        next(module for module in model.modules() if hasattr(module, "weight")).weight.data.zero_()
        return real(model, config)

    assert verdict().ok is True
    monkeypatch.setattr(for_workloads, "convert", zeroing)
    assert verdict().ok is False


def test_a_fault_in_backward_alone_is_caught():
    def halve_the_gradient(x):
        return x if x.dtype == torch.float32 else 0.1 * x + 0.9 * x.detach()

    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32), toys.Calls(halve_the_gradient))
    found = check(Workload(model=model, batch=torch.randn(8, 32)), precision="bf16")
    assert (found.ok, found.message.split()[0]) == (False, "gradients")


def test_fp16_that_overflows_is_caught():
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(lambda x: x * 1e6), nn.Linear(8, 8))
    found = check(Workload(model=model, batch=torch.randn(4, 8)), precision="fp16")
    assert (found.ok, "not finite" in found.message) == (False, True)


@pytest.mark.parametrize(
    ("layer", "said"), [(lambda x: x + torch.randn_like(x), "random"), (lambda x: torch.sin(1e4 * x), "Rounding")]
)
def test_says_so_where_it_cannot_tell(layer, said):
    model = nn.Sequential(nn.Linear(8, 8), toys.Calls(layer))
    found = check(Workload(model=model, batch=torch.randn(4, 8)), precision="bf16")
    assert (found.ok, said in found.message) == (None, True)


def bits_of_a_scripts_first_step(autocast, weights):
    first_step, model = FirstStep(Config(model="train.py"), 0), torch.nn.Linear(2, 2, dtype=weights)
    first_step.attach(SimpleNamespace(on_new=[], found_late=False, known={0: SimpleNamespace(module=lambda: model)}))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        return first_step.sample().bits


@pytest.mark.parametrize(
    ("autocast", "weights", "bits"), [(False, torch.float32, 16), (True, torch.float32, 7), (False, torch.float16, 10)]
)
def test_a_script_is_allowed_the_rounding_of_its_own_precision(autocast, weights, bits):
    assert in_new_process(bits_of_a_scripts_first_step, autocast, weights) == bits
