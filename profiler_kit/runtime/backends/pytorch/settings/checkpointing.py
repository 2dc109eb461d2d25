"""`--checkpointing`: recompute a model's repeated blocks in backward."""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import patches, replicas
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import Parts, TorchSetting
from profiler_kit.runtime.faults import Function

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
LARGEST_BUFFER = 1 << 15
"""Larger ones are masks and tables, and copying them would cost the memory that is to be saved."""

ran: set[str] = set()
"""The classes of the blocks that have run under a checkpoint."""


def blocks_of(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules of which a container holds several alike, or else of which any module does."""
    return dict(_repeated(model, "", anywhere=False)) or dict(_repeated(model, "", anywhere=True))


def _repeated(module: nn.Module, path: str, *, anywhere: bool) -> Iterator[tuple[str, nn.Module]]:
    # Recomputing a single layer saves nothing: its input is kept all the same.
    children = {name: it for name, it in module.named_children() if next(it.children(), None) is not None}
    kinds, is_container = Counter(map(type, children.values())), isinstance(module, _CONTAINERS)
    for name, child in children.items():
        inner = list(_repeated(child, f"{path}{name}.", anywhere=anywhere))
        is_called = type(child).forward is not nn.Module.forward and next(child.parameters(), None) is not None
        is_plain = type(child) in _CONTAINERS
        is_block = is_called and kinds[type(child)] > 1 and (is_container or (anywhere and not is_plain))
        yield from [(f"{path}{name}", child)] if is_block and not (inner and isinstance(child, _CONTAINERS)) else inner


def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A block's checkpointed forward. Bound under this name, it follows a deep copy and stays out of a pickle."""
    if not torch.is_grad_enabled() or torch.jit.is_tracing():
        return type(self).forward(self, *args, **kwargs)
    _note_run(type(self).__name__)
    # The caller may go on to change a list, as DenseNet does.
    args = tuple(list(each) if type(each) is list else each for each in args)
    if torch.compiler.is_compiling():  # The compiler recomputes values only, and writes each buffer once.
        return checkpoint(_call, self, *args, use_reentrant=False, **kwargs)
    before = [
        (layer._buffers, name, buffer.clone())
        for layer in self.modules()
        for name, buffer in layer._buffers.items()
        if buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.numel() <= LARGEST_BUFFER
    ]
    contexts = nullcontext(), _EarlierBuffers(before)
    return checkpoint(_call, self, *args, use_reentrant=False, context_fn=lambda: contexts, **kwargs)


class _EarlierBuffers:
    """The recomputation runs on copies of the buffers as forward found them, or BatchNorm would count a batch twice."""

    def __init__(self, before: list[tuple[dict[str, Any], str, torch.Tensor]]) -> None:
        self._before = before

    def __enter__(self) -> None:
        self._own = [buffers[name] for buffers, name, _ in self._before]
        for buffers, name, value in self._before:
            buffers[name] = value.clone()

    def __exit__(self, *_: object) -> None:
        for (buffers, name, _value), own in zip(self._before, self._own, strict=True):
            buffers[name] = own


def _note_run(kind: str) -> bool:
    ran.add(kind)
    return True


def _call(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(block).forward(block, *args, **kwargs)


def apply(config: Config, parts: Parts) -> None:
    for block in blocks_of(parts.model).values() if config.checkpointing == "on" else ():
        if "forward" not in vars(block):
            # The compiler then calls it as it traces, and leaves it out of the graph. This imports the compiler.
            torch.compiler.assume_constant_result(_note_run)
            block.forward = MethodType(forward, block)


def _is_wrapped(block: nn.Module) -> bool:
    return getattr(vars(block).get("forward"), "__func__", None) is forward


def _unwrap(model: nn.Module) -> None:
    for block in filter(_is_wrapped, model.modules()):
        del block.forward


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if config.checkpointing != "on":
        return
    facts.checkpointed = sorted(ran)
    if config.inference:
        yield "--checkpointing changed nothing: inference has no backward."
    elif not ran:
        yield "--checkpointing changed nothing: the step calls no repeated blocks, such as a ModuleList's layers."


_WITH_BUFFERS = f"""\
from contextlib import contextmanager, nullcontext
import torch
from torch.utils.checkpoint import checkpoint
@contextmanager
def swapped(saved):  # so that recomputing updates no buffer again
    own = [getattr(m, name) for m, name, _ in saved]
    try:
        yield [setattr(*each) for each in saved]
    finally:
        for (m, name, _), buffer in zip(saved, own):
            setattr(m, name, buffer)
def checkpointed(block, run):
    def forward(*args, **kwargs):
        args = [list(x) if type(x) is list else x for x in args]
        if not torch.compiler.is_compiling():
            saved = [(m, name, b.clone()) for m in block.modules()
                     for name, b in m.named_buffers(recurse=False)
                     if b.numel() <= {LARGEST_BUFFER}]
            kwargs["context_fn"] = lambda: (nullcontext(), swapped(saved))
        return checkpoint(run, *args, use_reentrant=False, **kwargs)
    block.forward = forward"""

_COPIES_THE_MODEL = r"deepcopy|pickle|Ema|EMA|AveragedModel|jit\.script|torch\.save\([\w.]+,"


def _lines(module: nn.Module, name: str) -> list[str]:
    if not (blocks := blocks_of(module)):
        return []
    kinds = sorted({type(each).__name__ for each in blocks.values()})
    chosen = f"[m for m in {name}.modules() if type(m).__name__ in {kinds}]"
    if sum(type(each).__name__ in kinds for each in module.modules()) > len(blocks):
        chosen = f"map({name}.get_submodule, {list(blocks)})"
    if any(buffer.numel() <= LARGEST_BUFFER for block in blocks.values() for buffer in block.buffers()):
        return [*_WITH_BUFFERS.splitlines(), f"for block in {chosen}:", "    checkpointed(block, block.forward)"]
    return [
        "from torch.utils.checkpoint import checkpoint",
        f"for block in {chosen}:",
        "    block.forward = lambda *args, run=block.forward, **kwargs: checkpoint(",
        "        run, *(list(x) if type(x) is list else x for x in args),",
        "        use_reentrant=False, **kwargs)",
    ]


def write(config: Config, recipe: Recipe) -> None:
    if config.checkpointing == "on":
        recipe.before += _lines(recipe.model, "model")


class ScriptCheckpointing:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._is_replicated = script, False
        patches.patch("torch.jit._recursive.create_script_module", _without_checkpoints)
        script.on_new_model.append(self._apply)
        script.on_failed_model.append(_unwrap)

    def _apply(self, module: nn.Module) -> None:
        if replicas.replicated_in(module):
            self._is_replicated = True  # A replica would run the checkpointed blocks of the first card.
        else:
            apply(self._script.config, Parts(module))

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        yield from verify(config, facts)
        if self._is_replicated:
            yield "--checkpointing was not applied: nn.DataParallel copies the blocks. Use --ranks."
        if facts.operators.own_checkpoints:
            yield self._script.has_its_own("checkpointing", "on", "checkpointing")

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if config.checkpointing != "on":
            return None
        first = editor.models[0].module() if editor.is_hugging_face else None
        if getattr(getattr(first, "module", first), "supports_gradient_checkpointing", False):
            return editor.give_trainer("gradient_checkpointing", True)
        if editor.mentions(_COPIES_THE_MODEL):
            raise CannotEdit("the script copies or pickles its model, which a replaced `forward` does not survive")
        # Within a function, the import would make `torch` a local name.
        editor.after_each_model(lambda module, name: [line for line in _lines(module, name) if line != "import torch"])


def _without_checkpoints(original: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Take the checkpoints off while TorchScript compiles a module, since it cannot compile them."""
    with ExitStack() as stack:
        for attributes in map(vars, filter(_is_wrapped, module.modules())):
            stack.callback(attributes.__setitem__, "forward", attributes.pop("forward"))
        return original(module, *args, **kwargs)


def shows(config: Config, facts: Facts) -> bool:
    return bool(facts.operators.own_checkpoints) or config.checkpointing != "on"


SETTING = TorchSetting(apply_to_model=apply, verify=verify, write=write, shows=shows, in_script=ScriptCheckpointing)
