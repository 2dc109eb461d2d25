"""`--pin-memory on`: every DataLoader pins its batches, and the loop copies them to the GPU without waiting."""

import ast
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Facts, Place
from profiler_kit.runtime import faults, functions, places
from profiler_kit.runtime.backends.pytorch import patches, tracing
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.loader import can_switch
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting
from profiler_kit.runtime.faults import Function
from profiler_kit.runtime.source_file import FUNCTIONS, SourceFile, called

CATCH = "Pinned batches cannot be swapped out, and must not be changed on the host after their copy has begun."
_PINS_BUFFERS = r"pin_memory\(|(?:empty|zeros)\w*\(.*pin_memory"


@dataclass
class _Copy:
    """A `.to()` or `.cuda()` of the user's that copies from the host to the GPU."""

    place: Place
    first_step: int
    is_blocking: bool
    is_safe: bool | None = None
    """Whether it may return before the copy is done. None until a second step reaches it."""

    sources: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """The pinned tensors of its first step, each with the bytes that it had."""


class Pinning:
    """CUDA has read pageable memory when a copy returns, and reads pinned memory later.

    So a copy goes without waiting only from pageable memory, or from a batch that the loader has just pinned and the
    script leaves as it is. A pinned buffer of the script's own may be filled again while the GPU still reads it.
    """

    def __init__(self, script: FollowedScript) -> None:
        patches.require(patches.PINNING)
        self._script, self._pinned = script, weakref.WeakSet[Any]()
        self._copies: dict[tuple[CodeType, int], _Copy] = {}
        self._datasets: set[int] = set()
        """Of the loaders that would not have pinned."""

        self._harm: str | None = None
        patches.patch("torch.utils.data.DataLoader.__iter__", self._begin_epoch)
        patches.patch("torch.utils.data._utils.pin_memory.pin_memory", self._pin)
        patches.patch("torch.Tensor.to", self._move)
        patches.patch("torch.Tensor.cuda", self._move)

    def _begin_epoch(self, original: Function, loader: Any) -> Any:
        if not loader.pin_memory and torch.cuda.is_available():
            loader.pin_memory = True
            self._datasets.add(id(loader.dataset))
        return original(loader)

    def _pin(self, original: Function, data: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(data, Tensor) and not (data.is_cpu and data.layout == torch.strided):
            self._harm = "a batch has a tensor that is sparse or on the GPU already, which cannot be pinned"
        if self._harm and self._datasets:
            return data
        pinned = original(data, *args, **kwargs)
        if type(pinned) is Tensor and pinned is not data:
            self._pinned.add(pinned.untyped_storage())
        return pinned

    def _move(self, original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        is_eager = not torch.compiler.is_compiling()
        if not (is_eager and type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided):
            return original(tensor, *args, **kwargs)
        caller = next(each for each in functions.frames() if not functions.is_ours(each.f_code))
        copy = self._copies.get(key := (caller.f_code, caller.f_lasti))
        if copy and faults.guarded(self._may_overlap)(copy, tensor) and copy.is_blocking:
            kwargs["non_blocking"] = True
        moved = original(tensor, *args, **kwargs)
        if not copy and moved.is_cuda and functions.is_users(caller.f_code.co_filename):
            has_chosen = "non_blocking" in kwargs or any(isinstance(each, bool) for each in args)
            if place := places.of_call(caller):
                copy = self._copies[key] = _Copy(place, self._script.steps.loop.steps_seen, not has_chosen)
                faults.guarded(self._may_overlap)(copy, tensor)
        return moved

    def _may_overlap(self, copy: _Copy, source: Tensor) -> bool:
        is_batch = source.untyped_storage() in self._pinned
        if not is_batch and source.is_pinned():
            copy.is_safe = False
        elif copy.is_safe is None:
            # On another stream, the script may count on the wait before it uses the tensor on the first.
            if torch.cuda.current_stream() != torch.cuda.default_stream():
                copy.is_safe = False
            elif self._script.steps.loop.steps_seen > copy.first_step:
                copy.is_safe = all(torch.equal(_bytes_of(each), before) for each, before in copy.sources)
                if not copy.is_safe:
                    self._harm = f"the script changes a batch on the host after its copy at {copy.place}"
                copy.sources = []
            elif is_batch and len(copy.sources) < 16:
                copy.sources.append((source, _bytes_of(source).clone()))
        return bool(copy.is_safe)

    def _changed(self) -> list[Place]:
        return [each.place for each in self._copies.values() if each.is_safe and each.is_blocking]

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if not config.device.startswith("cuda"):
            yield "--pin-memory changed nothing: it applies to NVIDIA and AMD GPUs only."
        elif facts.loader.num_workers is None:
            yield "--pin-memory changed nothing: the steps' batches come from no DataLoader."
        elif self._harm:
            yield f"--pin-memory is not safe here: {self._harm}."
        elif not shows(config, facts):
            yield "--pin-memory changed nothing: no pinned batch is copied to the GPU. The loop may first convert it."
        elif not (self._datasets or self._changed()):
            self._script.started.unchanged["pin_memory"] = "The script already pins its batches."

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if self._datasets:  # A loader that has not run yet may have batches that cannot be pinned.
            editor.give_loaders("pin_memory", True, datasets=self._datasets)
        calls = [(file := editor.file(place.file), file.call_at(place)) for place in self._changed()]
        calls = [(file, call) for file, call in calls if _stays_safe(editor, file, call)]
        if not (calls or self._datasets):
            raise CannotEdit("the lines that copy the batch may serve other copies, which must wait")
        for file, call in calls:
            editor.set_keyword(file, call, "non_blocking", True)
        editor.catch(CATCH)


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def _stays_safe(editor: ScriptEditor, file: SourceFile, call: ast.Call) -> bool:
    """Whether later calls are like those of the first steps. A helper may be asked to copy back to the host."""
    if called(call) not in ("to", "cuda") or editor.mentions(r"cuda\.Stream\("):
        return False
    around = list(file.around(call))
    if any(loop in around for _, loop in editor.loops()):
        return True
    given = {x.id for each in (*call.args, *call.keywords) for x in ast.walk(each) if isinstance(x, ast.Name)}
    holders = [each for each in around if isinstance(each, (*FUNCTIONS, ast.Lambda))]
    parameters = {x.arg for each in holders for x in ast.walk(each.args) if isinstance(x, ast.arg)} - {"self"}
    has_one_caller = all(editor.mentions(rf"\b{getattr(each, 'name', '')}\b") == 2 for each in holders)
    is_to_the_gpu = called(call) == "cuda" or given.isdisjoint(parameters)
    return (has_one_caller or is_to_the_gpu) and not editor.mentions(_PINS_BUFFERS)


def shows(config: Config, facts: Facts) -> bool:
    copies = facts.mistakes.copies_to_gpu
    return bool(facts.loader.pin_memory) and (copies is None or copies.pinned > 0)


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    """It only times the copies. Whether they are safe shows in a fresh trial."""

    def move(original: Function, tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_cpu and not any(isinstance(each, bool) for each in args):
            caller = next(each for each in functions.frames() if not functions.is_ours(each.f_code))
            kwargs = {"non_blocking": True} | kwargs if functions.is_users(caller.f_code.co_filename) else kwargs
        return original(tensor, *args, **kwargs)

    patches.patch("torch.Tensor.to", move)
    patches.patch("torch.Tensor.cuda", move)
    with running.loaders.changed(pin_memory=True):
        yield


SETTING = TorchSetting(
    shows=shows,
    in_script=Pinning,
    switch=switch,
    can_switch=lambda config, running: not tracing.graphs() and can_switch(config, running),
)
