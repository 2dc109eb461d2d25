"""Learn when compiled code is called. A hook on its modules would be compiled into the graph."""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch

from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.faults import guarded
from profiler_kit.runtime.patching import all_or_nothing, hide_our_frames, wrapped

_MODULE_CALL = "torch._dynamo.eval_frame.OptimizedModule.__call__"


def follow_compiled(first_use: Callable[[], None], enter: Callable[[Any], bool], leave: Callable[[], None]) -> None:
    """Hook each call of compiled code. `enter` gets its first argument, and says whether `leave` is to follow."""
    around: Any = None

    @guarded
    @all_or_nothing()
    def install() -> Any:
        patches.require(patches.COMPILER)
        around = functools.partial(_around, torch.compiler.disable(enter), torch.compiler.disable(leave))
        patches.replace(_MODULE_CALL, call := around(patches.get(_MODULE_CALL)))
        for function in (call, wrapped(print, print)):
            patches.get("torch._dynamo.eval_frame.skip_code")(function.__code__)
        return around

    def compile(original: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal around
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kwargs)
        if around is None:
            first_use()
            around = install() or (lambda function: function)
        compiled = original(*args, **kwargs)
        is_decorator = (args[0] if args else kwargs.get("model")) is None
        return around(compiled) if isinstance(compiled, FunctionType) and not is_decorator else compiled

    patches.patch("torch.compile", compile)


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
