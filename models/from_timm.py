"""Any timm classifier, as `timm:NAME`."""

import difflib
from typing import Any

import timm
import torch

from profiler_kit import ProfkitError, Workload

from .supervised import classify


def build(batch_size: int, name: str, input_shape: tuple[int, ...] | None = None, **options: Any) -> Workload:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name.lower(), timm.list_models(), n=1)
        hint = f"Did you mean timm:{close[0]}?" if close else "`timm.list_models()` gives the names."
        raise ProfkitError(f"timm has no model {name!r}.", hint)
    if input_shape:
        options.setdefault("in_chans", input_shape[0])
        if timm.get_pretrained_cfg_value(name, "fixed_input_size"):
            options.setdefault("img_size", input_shape[1:])
    model = timm.create_model(name, pretrained=False, **{"num_classes": 1000} | options)
    inputs = torch.randn(batch_size, *(input_shape or model.pretrained_cfg["input_size"]))
    return classify(model, inputs, torch.randint(model.num_classes, (batch_size,)))
