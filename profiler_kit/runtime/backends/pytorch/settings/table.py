"""torch's settings by their axes' names, in the order in which they are applied."""

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch.settings import (
    accumulate,
    checkpointing,
    compile,
    denormals,
    layout,
    loader,
    optimizer,
    persistent_workers,
    precision,
    sharding,
    switches,
    threads,
)

SETTINGS = {
    "flush_denormal": denormals.SETTING,
    "set": switches.SETTING,
    "threads": threads.SETTING,
    "precision": precision.SETTING,
    "memory_format": layout.SETTING,
    "checkpointing": checkpointing.SETTING,
    "sharding": sharding.FSDP,
    "accumulate": accumulate.SETTING,
    "optimizer": optimizer.SETTING,
    "persistent_workers": persistent_workers.SETTING,
    "workers": loader.SETTING,
    "ranks": sharding.DDP,
    "compile": compile.SETTING,
}
PROCESS_WIDE = {name: setting for name, setting in SETTINGS.items() if setting.apply_to_process}


def apply_to_process(config: Config) -> None:
    """Apply the process-wide settings. For a workload this follows the build, so they win over the model's own."""
    for setting in SETTINGS.values():
        if setting.apply_to_process:
            setting.apply_to_process(config)
