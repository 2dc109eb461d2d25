import pytest
import torch

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch.failures import explain


@pytest.mark.parametrize(
    ("script", "advice"), [(None, "Try a smaller --batch-size."), ("file", "Try a smaller batch.")]
)
def test_running_out_of_memory_names_only_an_option_that_can_be_given(script, advice):
    found = explain(torch.OutOfMemoryError("CUDA out of memory."), Config(model="train.py", script=script))
    assert found == ("out_of_memory", f"Out of memory. {advice}")
