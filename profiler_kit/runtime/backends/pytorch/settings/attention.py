"""`--attention`: which kernel `scaled_dot_product_attention` prefers, in place of a Hugging Face model's own too."""

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend

from profiler_kit.core.config import Config
from profiler_kit.core.edits import Argument, CannotEdit
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch import tracing
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.running import Running
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting

CATCH = "Inputs that this kernel cannot take go to a slower one, which may need more memory."
CATCH_OF_SDPA = "The model then cannot return its attention weights."

_AHEAD_OF = {
    "cudnn": (),
    "flash": ("cudnn",),
    "efficient": ("cudnn", "flash"),
    "math": ("cudnn", "flash", "mem_efficient"),
}
"""The kernels to switch off. An order would not do: on an H100, torch's first call puts cuDNN first again."""

_HAS_CACHE_TAG = hasattr(getattr(torch.compiler, "config", None), "cache_key_tag")
_NEEDS_EAGER = ("attn_logit_softcapping", "output_attentions")


def check(config: Config) -> None:
    if config.attention == "sdpa":
        raise Unsupported('--attention sdpa is for scripts. Build the model with attn_implementation="sdpa".')


def _cudnn_first() -> list[int]:
    """torch's own order has cuDNN after math, which must stay on. The public way to change it lasts for one block."""
    return sorted(torch._C._get_sdp_priority_order(), key=lambda kernel: kernel != SDPBackend.CUDNN_ATTENTION.value)


def _prefer(kernel: str) -> None:
    for name in _AHEAD_OF[kernel]:
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(False)
    if kernel == "cudnn":
        torch._C._set_sdp_priority_order(_cudnn_first())


def apply(config: Config) -> None:
    if config.attention not in _AHEAD_OF:
        return
    _prefer(config.attention)
    if _HAS_CACHE_TAG:  # The compiler's cache does not tell the kernels apart.
        torch.compiler.config.cache_key_tag += config.attention


def _lines(kernel: str, *, compiles: bool) -> list[str]:
    lines = [f"torch.backends.cuda.enable_{name}_sdp(False)" for name in _AHEAD_OF[kernel]]
    if kernel == "cudnn":
        lines = [f"torch._C._set_sdp_priority_order({_cudnn_first()})  # cuDNN's attention first"]
    if compiles and _HAS_CACHE_TAG:
        lines.append(f'torch.compiler.config.cache_key_tag += "{kernel}"  # or cached code keeps its old kernel')
    return lines


def write(config: Config, recipe: Recipe) -> None:
    if config.attention in _AHEAD_OF:
        recipe.before += [f"# {CATCH}", *_lines(config.attention, compiles=config.compiles)]


def verify(config: Config, facts: Facts) -> Iterator[str]:
    ran = facts.operators.attention_kernels
    if config.attention and not ran:
        yield "--attention changed nothing: no call of scaled_dot_product_attention was seen."
    elif ran and config.attention in _AHEAD_OF and config.attention not in ran:
        yield (
            f"--attention {config.attention} was asked for, but attention ran with {' and '.join(ran)}. The kernel "
            "cannot take these inputs on this device, or the code chooses its own. cudnn and flash need bf16 or fp16."
        )


def _eager_models(module: nn.Module) -> list[Any]:
    """Hugging Face's models within it that write their attention out."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    models: list[Any] = [each for each in module.modules() if isinstance(each, kind)]
    return [each for each in models if each.config._attn_implementation == "eager"]


def _reasons_to_stay_eager(models: list[Any]) -> Iterator[str]:
    for model in models:
        if needs := next((name for name in _NEEDS_EAGER if getattr(model.config, name, None)), None):
            yield f"{type(model).__name__} needs eager attention for its {needs}."
        elif not (model._supports_sdpa and hasattr(model, "set_attn_implementation")):
            yield f"{type(model).__name__} cannot switch from eager attention."


class ScriptAttention:
    def __init__(self, script: FollowedScript) -> None:
        self._switched: set[int] = set()
        self._refusal: str | None = None
        script.on_new_model.append(self._leave_eager)

    def _leave_eager(self, module: nn.Module) -> None:
        models = _eager_models(module)
        self._refusal = self._refusal or next(_reasons_to_stay_eager(models), None)
        for model in () if self._refusal else models:
            model.set_attn_implementation("sdpa")
            self._switched.add(id(model))

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        yield from verify(config, facts)
        if config.attention == "sdpa" and not self._switched:
            yield "--attention sdpa changed nothing: the script has no Hugging Face model with eager attention."
        if self._refusal:
            yield f"--attention {config.attention} was not applied: {self._refusal}"

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        if self._switched:
            self._edit_models(editor)
        if config.attention in _AHEAD_OF:
            editor.at_start("torch", _lines(config.attention, compiles="compile" in editor.in_use))
            editor.catch(CATCH)

    def _edit_models(self, editor: ScriptEditor) -> None:
        if editor.mentions("output_attentions|head_mask"):
            raise CannotEdit("the script has output_attentions or head_mask, which need eager attention")
        files = editor.files_with("attn_implementation")
        found = [(file, x) for file in files for x in file.nodes if isinstance(x, ast.keyword)]
        given = [(file, x.value) for file, x in found if x.arg == "attn_implementation"]
        flags = ("--attn_implementation", "--attn-implementation")
        if typed := next((flag for word in sys.argv if (flag := word.partition("=")[0]) in flags), None):
            editor.give_argument(Argument(flags, (typed, "sdpa")))
        elif len(given) == 1:
            editor.set_value(*given[0], "sdpa")
        else:
            editor.after_each_model(self._switching_lines)
        editor.catch(CATCH_OF_SDPA)

    def _switching_lines(self, module: nn.Module, name: str) -> list[str]:
        paths = [path for path, each in module.named_modules(prefix="_") if id(each) in self._switched]
        outermost = [path[2:] for path in paths if not any(path.startswith(f"{other}.") for other in paths)]
        owners = (f'{name}.get_submodule("{path}")' if path else name for path in outermost)
        return [f'{owner}.set_attn_implementation("sdpa")' for owner in owners]


def _eager_in(running: Running) -> list[Any]:
    return [each for model in running.models() for each in _eager_models(model)] if running.config.script else []


@contextmanager
def switch(config: Config, running: Running) -> Iterator[None]:
    were_on = {name: getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _AHEAD_OF["math"]}
    order, models = torch._C._get_sdp_priority_order(), _eager_in(running)
    if config.attention in _AHEAD_OF:
        _prefer(config.attention)
    for model in models:
        model.set_attn_implementation("sdpa")
    yield
    for model in models:
        model.set_attn_implementation("eager")
    for name, was_on in were_on.items():
        getattr(torch.backends.cuda, f"enable_{name}_sdp")(was_on)
    torch._C._set_sdp_priority_order(order)


def can_switch(config: Config, running: Running) -> bool:
    """Compiled code keeps its kernel."""
    return not (running.config.attention or tracing.graphs() or any(_reasons_to_stay_eager(_eager_in(running))))


SETTING = TorchSetting(
    check=check,
    apply_to_process=apply,
    verify=verify,
    write=write,
    in_script=ScriptAttention,
    switch=switch,
    can_switch=can_switch,
)
