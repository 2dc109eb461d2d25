"""Which device a user's loop is said to run on."""

from types import SimpleNamespace

import pytest
import torch

from profiler_kit.core.measurement import WarmUp
from profiler_kit.core.messages import Started
from profiler_kit.runtime.backends.pytorch.observer import TorchObserver, _where_it_computes


def device_named(*devices):
    observer, started = TorchObserver(), Started(warm_up=WarmUp(first_step_ms=1, steps=0, step_ms=1))
    like = {"dtype": torch.float32, "numel": lambda: 1000, "dim": lambda: 2}
    observer._weights = [SimpleNamespace(device=torch.device(each), **like) for each in devices]
    observer.describe(started)
    return started.settings.device


def test_apples_gpu_has_the_name_that_the_option_gives_it_though_a_weight_is_on_the_host():
    assert device_named("cpu", "mps:0") == "mps"


@pytest.mark.parametrize(("peak_bytes", "device"), [(512, "cpu"), (4000, "cuda:0")])
def test_weights_on_the_host_ran_on_the_card_only_if_it_has_held_one(monkeypatch, peak_bytes, device):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: peak_bytes)
    assert str(_where_it_computes([torch.ones(1000)])) == device
