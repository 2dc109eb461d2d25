"""Run the numerical check on a torch workload within this process."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.measure.schedule import numerics
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.backends.pytorch.settings import for_workloads


def check(build: Callable[[], Any], config: Config, *, zeroed: bool = False) -> Numerics:
    """With `zeroed`, applying the config also zeroes the model's first layer."""
    reference, convert = numerics.reference_of(config), for_workloads.convert

    def zero_first_layer(model: torch.nn.Module, config: Config) -> Any:
        next(module for module in model.modules() if hasattr(module, "weight")).weight.data.zero_()
        return convert(model, config)

    def take(wanted: Config, sampling: Sampling) -> TrainingSample:
        pytorch.configure(wanted, None)
        with mock.patch.object(for_workloads, "convert", zero_first_layer if zeroed and wanted == config else convert):
            return pytorch.sample(lambda _: (build(), None), wanted, sampling, lambda: None)

    return numerics.compare(take, reference, config)
