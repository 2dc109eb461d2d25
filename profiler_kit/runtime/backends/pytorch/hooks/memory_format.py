"""`--memory-format` for a script's models."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.settings import for_workloads, layout, saving
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts
from profiler_kit.runtime.drivers.user_loop import UserLoop

SHARED = (
    "{} of the weights keep their layout, because the script holds other tensors in the same memory, such as an "
    "earlier state_dict(). Only their inputs are channels_last."
)


class ScriptLayout:
    def __init__(self, config: Config, loop: UserLoop) -> None:
        self._config, self._loop = config, loop
        self.converted = WeakIdKeyDictionary()
        """The weights whose layout we have changed."""

        self.is_scripts_own = False
        """Whether the script had made some channels_last itself."""

    def patch_torch(self) -> None:
        patches.require(patches.LAYOUT)
        patches.patch("torch.nn.parallel.DistributedDataParallel.__init__", self._before_sharing)
        saving.allow_channels_last(self.converted.__contains__)

    def _before_sharing(
        self, original: Callable[..., None], shared: Any, module: nn.Module, *args: Any, **kwargs: Any
    ) -> None:
        """DistributedDataParallel lays its buckets out as the weights are."""
        self.apply(Parts(module))
        original(shared, module, *args, **kwargs)

    def apply(self, parts: Parts) -> None:
        weights = [
            each for each in parts.model.parameters() if not nn.parameter.is_lazy(each) and each not in self.converted
        ]
        weights = [each for each in weights if each.dim() in layout.CHANNELS_LAST]
        self.is_scripts_own |= any(each.stride(1) == 1 and not each.is_contiguous() for each in weights)
        if self._config.memory_format != "channels_last":
            return
        others = [each for each in weights if not each.is_contiguous(memory_format=layout.CHANNELS_LAST[each.dim()])]
        shared = {id(each) for each in others if _shares_memory(each)}
        layout.apply(self._config, parts, lambda weight: id(weight) not in shared)
        for weight in (each for each in others if id(each) not in shared):
            self.converted[weight] = True
            if weight.grad is not None:
                weight.grad = for_workloads.convert_batch(weight.grad, parts)
        if shared:
            self._loop.remark(SHARED.format(len(shared)))


def _shares_memory(weight: Tensor) -> bool:
    """A new layout means new memory, and whatever else reads the old would stop following the training."""
    if type(weight.data) is not Tensor or weight.is_meta or weight.layout != torch.strided:
        return False
    storage = weight.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # The weight, and `storage` itself.
