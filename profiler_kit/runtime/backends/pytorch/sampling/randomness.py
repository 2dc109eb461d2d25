"""Make two configs draw the same random numbers: in the model, and in a loader wherever it runs."""

import random
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from profiler_kit.runtime import entropy, reachable
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.patching import patch

Generators = dict[str, Any]

GLOBAL: Generators = {
    "Python's random": vars(random)["_inst"],
    "numpy.random": vars(np.random.mtrand)["_rand"],
    "torch's generator": torch.default_generator,
}
_KINDS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_DROPOUT_RATES = ("dropout", "attention_dropout", "attn_dropout", "dropout_p", "dropout_prob")


def align_draws(undo: ExitStack, *, compiles: bool) -> None:
    """Another layout, precision or compiler would draw other dropout masks and other noise from the same seed."""
    for name in _DROPOUTS:
        undo.callback(patches.replace(f"torch.nn.functional.{name}", _scale_for_dropout))
    undo.callback(patches.replace("torch.randn_like", _in_index_order(torch.randn)))
    undo.callback(patches.replace("torch.rand_like", _in_index_order(torch.rand)))
    undo.callback(patches.replace("torch.seed", lambda: torch.manual_seed(entropy.fresh_seed()).initial_seed()))
    if compiles:
        undo.enter_context(patches.get("torch._inductor.config").patch(fallback_random=True))


def _scale_for_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """A constant stands in for the mask, so that a pass in the wrong one of train and eval mode still shows."""
    return input * 0.875 if training and input.is_floating_point() else input


def _in_index_order(draw: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def draw_like(input: Tensor, **options: Any) -> Tensor:
        generator = {"generator": options.pop("generator")} if "generator" in options else {}
        wants_gradient, result = options.pop("requires_grad", False), torch.empty_like(input, **options)
        result = result.copy_(draw(input.shape, device=result.device, **generator))
        return result.requires_grad_() if wants_gradient else result

    return draw_like


def switch_dropout_off(model: nn.Module) -> None:
    """Attention kernels and recurrent layers take their rate from an attribute."""
    for layer in model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
        for name in _DROPOUT_RATES:
            if isinstance(vars(layer).get(name), float):
                setattr(layer, name, 0.0)
    for name in {type(layer).__module__ for layer in model.modules()}:
        if hasattr(module := sys.modules.get(name), "eager_attention_forward"):
            patch(module, "eager_attention_forward", _without_dropout)


def _without_dropout(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Hugging Face's attention, written out. It must agree with a kernel, in which no constant stands in."""
    stand_in, nn.functional.dropout = nn.functional.dropout, _unchanged
    try:
        return attend(*args, **kwargs)
    finally:
        nn.functional.dropout = stand_in


def _unchanged(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    return input


def torch_state() -> list[bytes]:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return [state.numpy().tobytes() for state in states]


def generators_of(*owners: Any) -> Generators:
    """Those that are attributes of these objects themselves."""
    found = {name: it for each in owners for name, it in getattr(each, "__dict__", {}).items()}
    return {name: it for name, it in found.items() if _is_own_generator(it)}


def _is_own_generator(value: Any) -> bool:
    is_seedable = issubclass(type(value), _KINDS) and type(value) is not random.SystemRandom
    return is_seedable and all(value is not each for each in GLOBAL.values())


def generators_in(**roots: Any) -> Generators:
    """Those that these objects hold, and the global variables of their modules."""
    found = list(reachable.walk(roots.items(), lambda value: isinstance(value, (*_KINDS, Tensor))))
    modules = {getattr(each, "__module__", None) or "" for each in roots.values()}
    modules |= {type(value).__module__ for _, value in found}
    for module in sorted(modules & sys.modules.keys()):
        found += vars(sys.modules[module]).items()
    known, own = set(), {}
    for name, value in found:
        if _is_own_generator(value) and id(value) not in known:
            known.add(id(value))
            own[name] = value
    return own


def state_of(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def checksum(generator: Any) -> int:
    state = state_of(generator)
    if isinstance(state, Tensor):
        return zlib.crc32(state.numpy().tobytes())
    if isinstance(generator, np.random.RandomState) and isinstance(state, tuple):
        return zlib.crc32(state[1].tobytes() + repr(state[2:]).encode())
    return zlib.crc32(repr(state).encode())


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


def seed(generators: Generators, key: object) -> None:
    for name, generator in generators.items():
        value = entropy.number(key, name)
        if isinstance(generator, np.random.Generator):
            _set_state(generator, type(generator.bit_generator)(value).state)
        else:
            (generator.manual_seed if isinstance(generator, torch.Generator) else generator.seed)(value)


@contextmanager
def seeded(generators: Generators, key: object) -> Iterator[None]:
    """Within it the draws depend on the key alone. Afterwards the generators go on as if none had been made."""
    states = [(each, state_of(each)) for each in generators.values()]
    seed(generators, key)
    try:
        with entropy.scope(key):
            yield
    finally:
        for generator, state in states:
            _set_state(generator, state)
