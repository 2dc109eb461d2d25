import pytest
import torch

from profiler_kit.runtime.backends.pytorch.settings import switches


@pytest.fixture
def own_settings():
    """For tests that prepare a step in this process, which changes torch's switches."""
    before = switches.read()
    torch.manual_seed(0)
    yield
    switches.apply(before)
    torch._dynamo.utils.counters.clear()
