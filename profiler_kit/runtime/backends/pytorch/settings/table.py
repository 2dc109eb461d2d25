"""torch's settings by their axes' names, in the order in which they are applied."""

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch.settings import (
    accumulate,
    anomaly_detection,
    attention,
    checkpointing,
    clean_ups,
    compile,
    denormals,
    deterministic_fill,
    gc_freeze,
    layout,
    loader,
    opencv_threads,
    optimizer,
    persistent_workers,
    pin_memory,
    precision,
    prefetch_factor,
    sharding,
    switches,
    threads,
)

SETTINGS = {
    "flush_denormal": denormals.SETTING,
    "set": switches.SETTING,
    "threads": threads.SETTING,
    "deterministic_fill": deterministic_fill.SETTING,
    "anomaly_detection": anomaly_detection.SETTING,
    "gc_collect": clean_ups.GC_COLLECT_SETTING,
    "empty_cache": clean_ups.EMPTY_CACHE_SETTING,
    "gc_freeze": gc_freeze.SETTING,
    "opencv_threads": opencv_threads.SETTING,
    "attention": attention.SETTING,
    "pin_memory": pin_memory.SETTING,
    "precision": precision.SETTING,
    "memory_format": layout.SETTING,
    "checkpointing": checkpointing.SETTING,
    "sharding": sharding.FSDP,
    "accumulate": accumulate.SETTING,
    "optimizer": optimizer.SETTING,
    "persistent_workers": persistent_workers.SETTING,
    "prefetch_factor": prefetch_factor.SETTING,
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
