import pytest
import torch

from profiler_kit.runtime.backends.pytorch import knobs


@pytest.fixture
def own_settings():
    """For tests that prepare a step in this process, which changes torch's switches."""
    before = knobs.read()
    torch.manual_seed(0)
    yield
    knobs.apply(before)
    torch._dynamo.utils.counters.clear()
