"""Any torchvision classifier."""

from typing import Any

import torch
import torchvision

from profiler_kit import Workload

from .supervised import classify

_ONE_HEAD = {"aux_logits": False, "init_weights": False}
_OPTIONS: dict[str, dict[str, Any]] = {"inception_v3": _ONE_HEAD, "googlenet": _ONE_HEAD}


def build(
    batch_size: int,
    name: str,
    input_shape: tuple[int, ...] | None = None,
    num_classes: int = 1000,
    **options: Any,
) -> Workload:
    shape = input_shape or ((3, 299, 299) if name == "inception_v3" else (3, 224, 224))
    model = torchvision.models.get_model(name, num_classes=num_classes, **_OPTIONS.get(name, {}) | options)
    if name.startswith("vit_"):
        # torchvision starts this head at zero, which would make every gradient behind it zero too.
        model.heads.head.reset_parameters()
    return classify(model, torch.randn(batch_size, *shape), torch.randint(num_classes, (batch_size,)))
