"""Reach the threads in which `nn.DataParallel` runs its replicas. They inherit neither autocast's dtype nor modes."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from profiler_kit.runtime.backends.pytorch import patches

Context = AbstractContextManager[Any]


def replicated_in(model: nn.Module | None) -> list[nn.Module]:
    """The modules that run on several cards."""
    modules = model.modules() if model is not None else ()
    return [each.module for each in modules if isinstance(each, nn.DataParallel) and len(each.device_ids) > 1]


def around_replicas(new_context: Callable[[], Context]) -> Callable[[], None]:
    """Each replica runs within a context that the calling thread has made. Gives the function that undoes this."""

    def call(context: Context, replica: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with context:
            return replica(*args, **kwargs)

    def parallel_apply(original: Any, replicas: list[nn.Module], *args: Any, **kwargs: Any) -> Any:
        return original([partial(call, new_context(), each) for each in replicas], *args, **kwargs)

    return patches.patch("torch.nn.parallel.data_parallel.parallel_apply", parallel_apply)
