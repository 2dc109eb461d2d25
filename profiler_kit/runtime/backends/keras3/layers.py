"""Find a Keras model's layers, and watch their calls. Keras has no hooks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


def named_layers(layer: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    yield path, layer
    for inner in layer._flatten_layers(include_self=False, recursive=False):
        yield from named_layers(inner, f"{path}.{inner.name}" if path else inner.name)


@contextmanager
def intercepted(layers: Iterable[Any], around: Callable[..., Any]) -> Iterator[None]:
    """Each call becomes `around(layer, call, *args, **kwargs)`."""
    distinct = {id(layer): (layer, vars(layer).get("call")) for layer in layers}.values()
    for layer, _ in distinct:
        vars(layer)["call"] = partial(around, layer, layer.call)
    try:
        yield
    finally:
        for layer, own in distinct:
            del vars(layer)["call"]
            if own:
                vars(layer)["call"] = own
