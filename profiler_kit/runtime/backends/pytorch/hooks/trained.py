"""Tell the models under training, and their copies, from teachers and other frozen models."""

import weakref
from collections import Counter
from collections.abc import Iterable

from torch import nn

from profiler_kit.runtime.backends.pytorch.hooks.models import Models


class TrainedModels:
    def __init__(self, models: Models, optimized: set[int]) -> None:
        """`optimized` grows, and holds the id of each weight that an optimizer has."""
        self._models, self._optimized = models, optimized
        self.with_gradients: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        """Those that the first step ran so. A sharded or offloaded optimizer has other weights than its model."""

        self._answers: weakref.WeakKeyDictionary[nn.Module, bool] = weakref.WeakKeyDictionary()
        self._known = 0, 0

    def includes(self, module: nn.Module) -> bool:
        """Whether it has a weight under training, or weights of the same shapes as such a model, as an EMA has."""
        if self._known != (known := (len(self._optimized), len(self.with_gradients))):
            self._known = known
            self._answers.clear()
        if (answer := self._answers.get(module)) is None:
            answer = self._answers[module] = self._includes(module)
        return answer

    def _includes(self, module: nn.Module) -> bool:
        weights = self._optimized | {
            id(x) for each in self.with_gradients for x in each.parameters() if x.requires_grad
        }
        others = (it for model in list(self._models.known.values()) if (it := model.module()) is not None)
        trained = (each for each in others if not weights.isdisjoint(map(id, each.parameters())))
        if not weights.isdisjoint(map(id, module.parameters())):
            return True
        shapes = _shapes(module.parameters())
        return any(_shapes(each.parameters()) <= shapes for each in trained)


def _shapes(weights: Iterable[nn.Parameter]) -> Counter[tuple[int, ...]]:
    return Counter(tuple(each.shape) for each in weights if not nn.parameter.is_lazy(each))
