"""`--threads`: how many threads an operator uses on the CPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import tracing
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting


def apply(config: Config) -> None:
    if config.threads:
        torch.set_num_threads(config.threads)


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if facts.threads != config.threads:
        yield f"{config.threads} threads were asked for, but the model's code set {facts.threads}."


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    before = torch.get_num_threads()
    apply(config)
    yield
    torch.set_num_threads(before)


SETTING = TorchSetting(
    apply_to_process=apply, verify=verify, switch=switch, can_switch=lambda config, running: not tracing.graphs()
)
