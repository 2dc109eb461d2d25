"""Seed the generators that a script leaves unseeded, so that two runs of it can be compared."""

import hashlib
import random
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from wrapt import register_post_import_hook

from profiler_kit.runtime import functions
from profiler_kit.runtime.patching import patch, replace

_scope: object = None
_calls: Counter[object] = Counter()


def number(*key: object) -> int:
    """32 bits that depend on the key alone."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=4).digest())


def fresh_seed() -> int:
    """Counted for each calling function, so that a library that only one config uses shifts no other seed."""
    code = next(frame.f_code for frame in functions.frames() if not functions.is_ours(frame.f_code))
    _calls[code.co_qualname] += 1
    return number(_scope, code.co_qualname, _calls[code.co_qualname])


def start(key: object) -> None:
    """The seeds from here on depend on this key."""
    global _scope, _calls
    _scope, _calls = key, Counter()


@contextmanager
def scope(key: object) -> Iterator[None]:
    global _scope, _calls
    outer = _scope, _calls
    start(key)
    try:
        yield
    finally:
        _scope, _calls = outer


def install(key: object) -> ExitStack:
    """Close the result to undo it."""
    start(key)
    undo = ExitStack()
    undo.callback(patch(random.Random, "seed", _seed))
    undo.callback(replace(random, "seed", vars(random)["_inst"].seed))
    # numpy takes the entropy of every unseeded generator from this one function.
    register_post_import_hook(
        lambda module: undo.callback(replace(module, "randbits", lambda bits: fresh_seed())),
        "numpy.random.bit_generator",
    )
    return undo


def _seed(original: Callable[..., None], generator: random.Random, a: Any = None, version: int = 2) -> None:
    original(generator, fresh_seed() if a is None else a, version)
