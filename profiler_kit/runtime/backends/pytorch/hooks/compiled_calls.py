"""Learn when compiled code is called. A hook on its modules would be compiled into the graph."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from profiler_kit.runtime.patching import hide_our_frames, patch, wrapped


def follow_compiled(first_use: Callable[[], None], enter: Callable[[Any], bool], leave: Callable[[], None]) -> None:
    """`enter` gets the call's first argument, and says whether `leave` is to follow."""
    around: Any = None

    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal around
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if around is None:
            from torch._dynamo.eval_frame import OptimizedModule, skip_code

            first_use()
            around = functools.partial(_around, torch.compiler.disable(enter), torch.compiler.disable(leave))
            OptimizedModule.__call__ = around(OptimizedModule.__call__)  # type: ignore[method-assign]
            for function in (OptimizedModule.__call__, wrapped(print, print)):
                skip_code(function.__code__)
        compiled = original(*args, **kwargs)
        is_decorator = (args[0] if args else kwargs.get("model")) is None
        return around(compiled) if isinstance(compiled, FunctionType) and not is_decorator else compiled

    patch(torch, "compile", compile)


def _around(enter: Callable[[Any], bool], leave: Callable[[], None], function: Callable[..., Any]) -> Any:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Called from other compiled code, it must leave that graph whole.
        if torch.compiler.is_dynamo_compiling() or not enter(args[0] if args else None):
            return function(*args, **kwargs)
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            hide_our_frames(error)
            raise
        finally:
            leave()

    return call
