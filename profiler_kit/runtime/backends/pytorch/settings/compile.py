"""`--compile`: torch.compile around the model, and what the compiler has done."""

from collections.abc import Iterator
from typing import Any

import torch
import torch._functorch.config
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.core.edits import CannotEdit
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.runtime.backends.pytorch import patches, tracing
from profiler_kit.runtime.backends.pytorch.hooks.models import Model
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import Parts, TorchSetting
from profiler_kit.runtime.faults import Function

BACKWARD_LINES = (
    ["import torch._functorch.config", 'torch._functorch.config.backward_pass_autocast = "off"']
    if hasattr(torch._functorch.config, "backward_pass_autocast")  # Older compilers have no such switch.
    else []
)

HOOKS_LINE = "torch._dynamo.config.skip_nnmodule_hook_guards = False  # run later hooks"
_EXPORTS = r"jit\.trace|onnx\.export|\.to_torchscript\(|\.to_onnx\("


def uses_cuda_graphs(config: Config) -> bool:
    return config.device.startswith("cuda") and config.compile in ("reduce-overhead", "max-autotune")


def _compiled(config: Config, function: Function) -> Function:
    # Backward runs outside autocast, as in eager mode; the compiler assumes otherwise unless told.
    if BACKWARD_LINES:
        torch._functorch.config.backward_pass_autocast = "off"
    # Else a hook that is added to a layer later, as for pruning, would never run.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    return torch.compile(function, mode=None if config.compile == "on" else config.compile)


def apply(config: Config, parts: Parts) -> None:
    if config.compiles:
        parts.wrapped = _compiled(config, parts.model if parts.wrapped is None else parts.wrapped)


def _call(config: Config, function: str, *arguments: str) -> str:
    mode = [] if config.compile == "on" else [f'mode="{config.compile}"']
    return f"{function}({', '.join([*arguments, *mode])})"


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if config.compile == "off":
        if facts.compiler.graphs:
            yield "--compile is off, but the model's own code calls torch.compile, so this is no eager time."
    elif not facts.compiler.graphs:
        yield "Nothing was compiled, so this is an eager time. `loss` must call the model that it is given."
    elif config.compile == "reduce-overhead" and not uses_cuda_graphs(config):
        yield "reduce-overhead is the same as --compile on here: CUDA graphs need an NVIDIA GPU."
    elif uses_cuda_graphs(config) and facts.compiler.cuda_graphs_skipped:
        yield f"CUDA graphs were skipped {facts.compiler.cuda_graphs_skipped} time(s). The worker's log says why."


def write(config: Config, recipe: Recipe) -> None:
    if config.compile != "off":
        if config.is_mixed and not config.inference:
            recipe.before += BACKWARD_LINES
        recipe.before.append(_call(config, "model = torch.compile", "model"))
    if uses_cuda_graphs(config):
        # Called for each batch, it would free the gradients that the earlier ones left.
        once = f"  # only before the first of the {config.accumulate} batches" if config.accumulate > 1 else ""
        recipe.each_step.append(f"torch.compiler.cudagraph_mark_step_begin(){once}")


def compiler_state() -> Compiler:
    from torch._dynamo.utils import counters  # It takes a second, which a launcher would pay for nothing.

    breaks = counters["graph_break"]
    return Compiler(
        graphs=counters["stats"]["unique_graphs"],
        graph_breaks=sum(breaks.values()),
        first_graph_break=next(iter(breaks), "").partition("\n")[0] or None,
        recompile_limit_hit=any("limit" in reason.partition("\n")[0] for reason in counters["unimplemented"]),
        cuda_graphs_skipped=counters["inductor"]["cudagraph_skips"],
        compile_cache_hits=counters["inductor"]["fxgraph_cache_hit"],
    )


class ScriptCompile:
    def __init__(self, script: FollowedScript) -> None:
        self._script, self._clones_gradients = script, False
        if script.config.compiles:
            patches.require(patches.COMPILER)
            script.wrappers.insert(0, self._wrapper)  # Innermost, since it calls the compiled model itself.

    def _wrapper(self, config: Config, model: Model, module: nn.Module, plain: Function) -> Function | None:
        if model.is_compiled:
            return None
        script, compiled, replays = self._script, _compiled(config, plain), uses_cuda_graphs(config)

        def call(eager: Function, /, *args: Any, **kwargs: Any) -> Any:
            if script.runs_eagerly:
                return eager(*args, **kwargs)
            script.ran_compiled = True
            if replays and script.steps.backward_passes:
                # A CUDA graph leaves the gradients in its own memory, which the next batch's replay overwrites.
                self._clones_gradients = True
                for weight in script.models.weights():
                    if weight.grad is not None:
                        weight.grad = weight.grad.clone()
            return compiled(*args, **kwargs)

        return call

    def verify(self, config: Config, facts: Facts) -> Iterator[str]:
        script = self._script
        if script.ran_compiled and not facts.compiler.graphs:
            yield "Nothing was compiled, so this is an eager time."
        elif script.ran_compiled:
            yield from verify(config, facts)
        if config.compiles or tracing.graphs():
            yield from script.out_of_reach("compile")
        if script.called and all(model.is_compiled for model in script.called):
            yield script.has_its_own("compile", "on", "torch.compile")

    def edit(self, config: Config, editor: ScriptEditor) -> None:
        """Hugging Face's `torch_compile=True` is not used, since it would also turn TF32 on."""
        if not config.compiles:
            return
        if self._clones_gradients:
            raise CannotEdit("under CUDA graphs, each weight.grad must be cloned between the batches of a step")
        if by_name := [model.name for model in editor.models if model.is_called_by_name]:
            # A compiled `forward` in its place would keep running the original's weights in a deep copy.
            raise CannotEdit(f"the script calls {by_name[0]}.forward(), which Module.compile() does not reach")
        if editor.mentions(_EXPORTS):  # No trial lasts until then.
            raise CannotEdit("the script traces or exports its model, which fails once that is compiled")
        is_mixed = config.is_mixed and "precision" in editor.settings and not config.inference
        editor.at_start("torch", [*(BACKWARD_LINES if is_mixed else []), HOOKS_LINE])
        editor.after_each_model(lambda module, name: [_call(config, f"{name}.compile")], outer=True)


def shows(config: Config, facts: Facts) -> bool:
    return bool(facts.compiler.graphs) or not config.compiles


SETTING = TorchSetting(apply_to_model=apply, verify=verify, write=write, shows=shows, in_script=ScriptCompile)
