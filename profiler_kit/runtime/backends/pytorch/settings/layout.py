"""`--memory-format`: channels_last, and oneDNN's blocked layout."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.mkldnn
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from profiler_kit.core.axes import AS_IS
from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import nest, patches, tracing
from profiler_kit.runtime.backends.pytorch.settings import saving
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.saving import CHANNELS_LAST
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import MakeWrapper, Parts, TorchSetting
from profiler_kit.runtime.faults import Function

SHARED = (
    "{} of the weights keep their layout, because the script holds other tensors in the same memory, such as an "
    "earlier state_dict(). Only their inputs are channels_last."
)
_NEEDS_CONTIGUOUS = r"safetensors|save_pretrained|push_to_hub|\.save_(?:state|model)\(|parameters_to_vector"
_FLATTENS = r"(?:\b(?:p|param|parameter|weight|grad)|\.data)\.view\("


def check(config: Config) -> None:
    if config.memory_format == "mkldnn":
        if config.device != "cpu" or not torch.backends.mkldnn.is_available():
            raise Unsupported("The mkldnn layout needs a CPU and a torch built with oneDNN.")
        if config.compile != "off":
            raise Unsupported("torch.compile cannot trace mkldnn tensors. Try channels_last.")


def apply(config: Config, parts: Parts) -> None:
    if config.memory_format == "mkldnn":
        parts.model = _in_mkldnn(parts.model, config)
    else:
        parts.batch_changes.append(_convert(config, parts.model, parts.model.parameters()))


def _convert(config: Config, model: nn.Module, weights: Iterable[Tensor]) -> Callable[[Tensor], Tensor]:
    """Change the weights' layout, and give the function that changes an input's."""
    ranks, last = _ranks(model), config.memory_format == "channels_last"

    def change(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dim() not in ranks or tensor.layout != torch.strided:
            return tensor
        return tensor.to(memory_format=CHANNELS_LAST[tensor.dim()]) if last else tensor.contiguous()

    # All are copied first, so that a failure, such as a full GPU, leaves the model as it was.
    for parameter, data in [(each, change(each.data)) for each in weights]:
        parameter.data = data
    return change


def _ranks(model: nn.Module) -> list[int]:
    """Which of 4-D and 5-D weights the model has. `Module.to(memory_format=...)` fails on a mix of them.

    A rank that no weight has is not an image or a volume: [B, T, C, H, W] is a series.
    """
    return sorted({parameter.dim() for parameter in model.parameters()} & CHANNELS_LAST.keys())


def _lines(module: nn.Module, name: str, assignment: str = "") -> list[str]:
    """What makes the module of that name channels_last."""
    if len(ranks := _ranks(module)) < 2:
        return [f"{assignment}{name}.to(memory_format={CHANNELS_LAST[rank]})" for rank in ranks]
    return [
        f"layouts = {CHANNELS_LAST}",
        f"for weight in {name}.parameters():",
        "    if weight.dim() in layouts:",
        "        weight.data = weight.data.to(memory_format=layouts[weight.dim()])",
    ]


def write(config: Config, recipe: Recipe) -> None:
    if config.memory_format == "channels_last" and (ranks := _ranks(recipe.model)):
        recipe.before += _lines(recipe.model, "model", "model = ")
        wanted = CHANNELS_LAST[ranks[0]] if len(ranks) == 1 else "layouts[inputs.dim()]"
        recipe.each_step.append(f"inputs = inputs.to(memory_format={wanted})")
    elif config.memory_format == "mkldnn":
        dtype = f"torch.{config.dtype}" if config.inference else ""
        if config.inference:
            recipe.before += ["from torch.utils.mkldnn import to_mkldnn", f"model = to_mkldnn(model.eval(), {dtype})"]
        recipe.each_step.append(f"inputs = inputs.to_mkldnn({dtype})")
        recipe.outputs += ".to_dense()"


def users_model(model: nn.Module) -> nn.Module:
    return model.model if isinstance(model, _Blocked) else model


def _in_mkldnn(model: nn.Module, config: Config) -> nn.Module:
    if config.inference:
        model = torch.utils.mkldnn.to_mkldnn(model, getattr(torch, config.dtype))

    def enter(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.dim() < 2:
            return tensor
        # Prepacked layers are outside autocast, so their input is cast here.
        return tensor.to_mkldnn(getattr(torch, config.dtype)) if config.inference else tensor.to_mkldnn()

    def leave(tensor: Tensor) -> Tensor:
        return tensor.to_dense() if tensor.is_mkldnn else tensor

    return _Blocked(model, enter, leave)


class _Blocked(nn.Module):
    """Runs a model in oneDNN's blocked layout, and gives dense outputs, which is all that losses take."""

    def __init__(self, model: nn.Module, enter: Any, leave: Any) -> None:
        super().__init__()
        self.model, self.enter, self.leave = model, enter, leave
        self.training = model.training

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = nest.map_tensors(self.enter, (args, kwargs))
        return nest.map_tensors(self.leave, self.model(*args, **kwargs))


class ScriptLayout:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._is_last = script, script.config.memory_format == "channels_last"
        self._script_has_it = self._keeps_some = False
        self._converted = WeakIdKeyDictionary()
        """The weights whose layout we have changed."""

        script.wrappers.append(lambda config, model, module, plain: self._apply(module))
        if self._is_last:
            patches.require(patches.LAYOUT)
            patches.patch("torch.nn.parallel.DistributedDataParallel.__init__", self._before_ddp)
            saving.allow_channels_last(self._converted.__contains__)
            script.before_updates(self._before_update)

    def _before_ddp(self, original: Function, shared: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        """Convert the model before DistributedDataParallel lays its buckets out as the weights are."""
        self._apply(module)
        original(shared, module, *args, **kwargs)

    def _before_update(self, optimizer: Any, is_early: bool) -> None:
        # Later on, the script may load a state, or swap its weights.
        may_differ = self._script.steps.loop.watched and self._converted
        if is_early or (may_differ and any(group.get("fused") for group in optimizer.param_groups)):
            match_layouts(optimizer)

    def _apply(self, module: nn.Module) -> Function | None:
        """Change the weights, and give the wrapper that changes the inputs."""
        weights = [x for x in module.parameters() if not nn.parameter.is_lazy(x) and x not in self._converted]
        weights = [each for each in weights if each.dim() in CHANNELS_LAST]
        self._script_has_it |= any(each.stride(1) == 1 and not each.is_contiguous() for each in weights)
        if not self._is_last:
            return None
        others = [each for each in weights if not each.is_contiguous(memory_format=CHANNELS_LAST[each.dim()])]
        shared = {id(each) for each in others if _shares_memory(each)}
        change = _convert(self._script.config, module, (x for x in module.parameters() if id(x) not in shared))
        for weight in (each for each in others if id(each) not in shared):
            self._converted[weight] = True
            if weight.grad is not None:
                weight.grad = change(weight.grad)
        if shared:
            self._keeps_some = True
            self._script.steps.loop.remark(SHARED.format(len(shared)))
        return partial(_with_changed_inputs, change)

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        if self._is_last:
            yield from self._script.out_of_reach("memory_format")
        if self._script_has_it:
            yield self._script.has_its_own("memory_format", "channels_last", "channels_last")

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        """A convolution gives its weights' layout, so the inputs need no edit."""
        if not self._is_last:
            return
        # No trial lasts until the script saves or resumes, so the proof would not show these.
        if editor.is_hugging_face or editor.mentions(f"{_NEEDS_CONTIGUOUS}|{_FLATTENS}"):
            raise CannotEdit("the script saves or flattens its weights in a way that fails for channels_last")
        has_own_fused = "optimizer" in editor.in_use and "optimizer" not in editor.settings
        if has_own_fused and (editor.is_lightning or editor.mentions(r"load_state|resume")):
            raise CannotEdit("its fused optimizer would update wrongly after resuming from an older checkpoint")
        if self._keeps_some:
            raise CannotEdit("the script holds other tensors in the memory of its weights")
        editor.after_each_model(_lines)


def _with_changed_inputs(change: Callable[[Tensor], Tensor], call: Function, /, *args: Any, **kwargs: Any) -> Any:
    def convert(value: Any) -> Any:
        """Anything but images stays the very object that the script passed, which the model may fill."""
        has_images = any(each.dim() in CHANNELS_LAST for each in nest.tensors(value))
        return nest.map_tensors(change, value) if has_images else value

    return call(*map(convert, args), **{name: convert(value) for name, value in kwargs.items()})


def _shares_memory(weight: Tensor) -> bool:
    """Whether another tensor shares the weight's memory, and so would go stale once the weight is copied."""
    if type(weight.data) is not Tensor or weight.is_meta or weight.layout != torch.strided:
        return False
    storage = weight.untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # The weight, and `storage` itself.


def match_layouts(optimizer: Any) -> None:
    """Give the optimizer's state the layout of its weights. A fused update goes by memory order, and never checks."""
    for weight, state in optimizer.state.items():
        for name, value in state.items() if isinstance(state, dict) and isinstance(weight, torch.Tensor) else ():
            is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
            if is_dense and value.shape == weight.shape and value.stride() != weight.stride():
                state[name] = torch.empty_like(weight, dtype=value.dtype, device=value.device).copy_(value)


def shows(config: Config, facts: Facts) -> bool:
    return ("memory_format" in (facts.in_use or ())) == (config.memory_format == "channels_last")


def _image_weights(running: Running) -> list[Tensor]:
    weights = {id(each): each for model in running.models() for each in model.parameters()}.values()
    return [each for each in weights if not nn.parameter.is_lazy(each) and each.dim() in CHANNELS_LAST]


@contextmanager
def switch(config: Config, running: Running) -> Iterator[MakeWrapper]:
    weights = [each for each in _image_weights(running) if not _shares_memory(each)]

    def lay_out(layout: Callable[[Tensor], torch.memory_format]) -> None:
        for weight in weights:  # One at a time, since the card may be full.
            weight.data = weight.data.clone(memory_format=layout(weight))
            if weight.grad is not None:
                weight.grad = weight.grad.clone(memory_format=layout(weight))
        for optimizer in running.optimizers():
            match_layouts(optimizer)

    saving.allow_channels_last(lambda weight: any(weight is each for each in weights))
    lay_out(lambda weight: CHANNELS_LAST[weight.dim()])
    yield lambda module: partial(_with_changed_inputs, _convert(config, module, ()))
    lay_out(lambda weight: torch.contiguous_format)


def can_switch(config: Config, running: Running) -> bool:
    is_new = config.memory_format == "channels_last" and running.config.memory_format in (AS_IS, "channels_first")
    # Compiled code and DistributedDataParallel's buckets are made for one layout.
    if not is_new or tracing.graphs() or torch.distributed.is_initialized():
        return False
    return bool(running.models()) and all(each.is_contiguous() for each in _image_weights(running))


SETTING = TorchSetting(
    check=check,
    apply_to_model=apply,
    write=write,
    shows=shows,
    in_script=ScriptLayout,
    switch=switch,
    can_switch=can_switch,
)
