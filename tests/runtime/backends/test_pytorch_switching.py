"""Switching a running training from one config to another, in this process."""

import gc

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info

from profiler_kit import Workload
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import backend as pytorch, patches
from profiler_kit.runtime.backends.pytorch.settings.running_loaders import RunningLoaders
from profiler_kit.runtime.drivers.workload import WorkloadLoop

pytestmark = pytest.mark.usefixtures("own_settings")
BASE = Config(model="toy")


def started():
    """Its loop, its switcher, and what the second convolution was given and gave in each step."""
    torch.manual_seed(0)
    model, seen = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 3)), []
    model[1].register_forward_hook(lambda layer, _, out: seen.append((out.dtype, layer.weight.is_contiguous())))
    workload = Workload(model=model, batch=torch.randn(4, 3, 8, 8), optimizer=lambda x: torch.optim.Adam(x, 0.01))
    (loop := WorkloadLoop(pytorch.prepare(workload, BASE))).time(2)
    return loop, loop.step.switcher(BASE, None), seen


def test_switching_the_layout_and_the_optimizer_back_and_forth_trains_as_never_switching_does():
    last, fused = {"memory_format": "channels_last"}, {"optimizer": "fused"}
    (plain, _, _), (loop, switcher, seen) = started(), started()
    for changes in (fused, fused | last, last, fused | last, fused, {}):
        switcher.switch(BASE.with_settings(changes))
        loop.time(2)
        plain.time(2)
        assert seen[-1][1] == ("memory_format" not in changes)
        assert bool(loop.step.optimizer.param_groups[0]["fused"]) == ("optimizer" in changes)
    torch.testing.assert_close(loop.step.trained, plain.step.trained, atol=1e-4, rtol=0)


def test_a_precision_and_the_settings_of_the_process_are_undone():
    loop, switcher, seen = started()
    for precision, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
        switcher.switch(BASE.with_settings({"precision": precision, "threads": 2, "set.deterministic": True}))
        loop.time(1)
        assert (seen[-1][0], bool(loop.step.scaler)) == (dtype, precision == "fp16")
        assert (torch.get_num_threads(), torch.are_deterministic_algorithms_enabled()) == (2, True)
    before = torch.get_num_threads()
    switcher.switch(BASE)
    assert not loop.time(1).block.skipped and seen[-1][0] == torch.float32 and not loop.step.scaler
    assert torch.get_num_threads() < before and not torch.are_deterministic_algorithms_enabled()


def test_the_attention_kernel_is_switched_and_undone(monkeypatch):
    monkeypatch.setattr("profiler_kit.runtime.backends.pytorch.tracing.graphs", lambda: 0)
    switcher, order, inputs = (
        started()[1],
        torch._C._get_sdp_priority_order(),
        torch.ones(3, 1, 1, 4, 8).requires_grad_(),
    )
    for kernel in ("math", "cudnn", None):
        config = BASE.with_settings({"attention": kernel})
        assert switcher.can_switch(config)
        switcher.switch(config)
        node = nn.functional.scaled_dot_product_attention(*inputs).grad_fn.name()
        assert (("Flash" in node), torch._C._get_sdp_priority_order() == order) == (kernel != "math", kernel != "cudnn")


def test_what_a_script_switches_on_meanwhile_is_on_afterwards():
    switcher = started()[1]
    switcher.switch(BASE.with_settings({"anomaly_detection": "off", "gc_freeze": "on"}))
    with torch.autograd.set_detect_anomaly(True):
        assert not torch.is_anomaly_enabled() and gc.get_freeze_count()
        switcher.switch(BASE)
        assert torch.is_anomaly_enabled() and not gc.get_freeze_count()
    assert not torch.is_anomaly_enabled()


@pytest.mark.parametrize(
    ("changes", "can"),
    [
        ({"precision": "bf16", "memory_format": "channels_last", "optimizer": "fused", "threads": 2}, True),
        ({"precision": "bf16-true"}, False),
        ({"optimizer": "sgd"}, False),
        ({"set.cudnn.benchmark": True}, False),
        ({"workers": 2}, False),
        ({"compile": "on"}, False),
        ({"batch_size": 8}, False),
    ],
)
def test_only_what_can_be_undone_is_switched(changes, can, monkeypatch):
    monkeypatch.setattr("profiler_kit.runtime.backends.pytorch.tracing.graphs", lambda: 0)
    assert started()[1].can_switch(BASE.with_settings(changes)) == can


def workers_of(samples):
    return getattr(get_worker_info(), "num_workers", 0)


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_a_loader_changes_within_its_epoch_which_keeps_its_length(monkeypatch):
    patches.require(patches.SWITCHING)
    monkeypatch.setattr(DataLoader, "__iter__", DataLoader.__iter__)
    loader = DataLoader(range(12), batch_size=2, collate_fn=workers_of)
    epoch = iter(loader)
    loaders, seen = RunningLoaders(lambda: [(epoch, loader)]), [next(epoch)]
    with loaders.changed(num_workers=2, persistent_workers=True):
        loaders.refresh()
        assert [*seen, *epoch] == [0, 2, 2, 2, 2, 2]
        workers = loader._iterator._workers
        epoch = iter(loader)
        assert epoch._workers is workers
        seen = [next(epoch), next(epoch)]
    loaders.refresh()
    assert [*seen, *epoch] == [2, 2, 0, 0, 0, 0] and list(loader) == [0] * 6
    assert not any(each.is_alive() for each in workers)
