"""Hold what really ran against what the config asked for."""

from typing import Any

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.messages import Effects
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import convert, knobs, process
from profiler_kit.runtime.backends.pytorch.counting import OperatorCounts


def judge(config: Config, counts: OperatorCounts, compiler: dict[str, Any], optimizer: Any) -> Effects:
    applied = {
        "dtypes": dict(counts.heavy_dtypes or counts.all_dtypes),
        "layouts": dict(counts.layouts),
        "threads": torch.get_num_threads(),
        "optimizer": optimizer and type(optimizer).__name__,
        "fused": optimizer and bool(optimizer.defaults.get("fused")),
        "loss_scaling": config.uses_scaler,
        **knobs.read(),
        **(compiler if config.compile != "off" or compiler["graphs"] or compiler["graph_breaks"] else {}),
    }
    observations = list(checks.without_effect(config, applied["dtypes"], counts.layouts))
    for name, transform in (convert.TRANSFORMS | process.TRANSFORMS).items():
        observations += [checks.no_effect(name, reason) for reason in transform.verify(config, applied)]
    return Effects(applied, observations, counts.flops or None, sorted(counts.left_out), process.state())
