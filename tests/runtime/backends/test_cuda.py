"""What differs between cards and builds of torch. tests/gpu has the tests that run on a card."""

from types import SimpleNamespace

import pytest
import torch

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.runtime.backends.pytorch import backend
from profiler_kit.runtime.backends.pytorch.sampling.rounding import mantissa_bits
from profiler_kit.runtime.backends.pytorch.settings import switches


@pytest.mark.parametrize("owner", [torch.backends, torch.backends.cudnn])
def test_strict_fp32_also_undoes_the_newer_tf32_switches(owner):
    before = switches.read()
    try:
        owner.fp32_precision = "tf32"
        assert switches.read()["cudnn.allow_tf32"] is True
        switches.apply(switches.STRICT)
        backends = torch.backends
        assert "tf32" not in [x.fp32_precision for x in (backends.cudnn.conv, backends.cudnn.rnn, backends.cuda.matmul)]
    finally:
        switches.apply(before)


@pytest.mark.parametrize(
    ("hip", "card", "bits"), [(None, (8, 0), 10), (None, (7, 0), 16), ("6", "gfx90a", 16), ("6", "gfx942:xnack-", 10)]
)
def test_the_limits_follow_the_arithmetic_that_the_card_has(hip, card, bits, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0) if hip else card)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=card))
    assert mantissa_bits(Config(model="", device="cuda"), {"matmul_precision": "medium"}) == bits


def test_cudnn_without_an_algorithm_is_out_of_memory():
    error = RuntimeError("FIND was unable to find an engine to execute this computation after trying 0 plans.")
    assert backend.explain(error, Config(model="", device="cuda"))[0] == "out_of_memory"


def test_a_mismatched_cudnn_blocks_nothing_and_no_card_is_counted_before_the_fork(monkeypatch):
    def refuse():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(torch.cuda, "device_count", refuse)
    backend.parallel.check_supported(Config(model="", device="cuda", ranks=2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setenv("RANK", "0")
    with pytest.raises(Unsupported, match="need 2 GPUs"):
        backend.parallel.join(Config(model="", device="cuda", ranks=2))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", refuse)
    card = SimpleNamespace(name="A card", uuid="aaaa", total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    assert backend.describe().devices == {"cuda:0": "A card"}
