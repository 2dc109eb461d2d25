"""The transform for `--compile`, and what the compiler has done."""

from collections.abc import Iterable, Iterator

import torch
import torch._functorch.config
from torch._dynamo.utils import counters

from profiler_kit.core.config import Config
from profiler_kit.core.facts import Compiler, Facts
from profiler_kit.runtime.backends.pytorch.settings.targets import Parts, Recipe

GRAPHED_MODES = ("reduce-overhead", "max-autotune")
BACKWARD_LINES = (
    ["import torch._functorch.config", 'torch._functorch.config.backward_pass_autocast = "off"']
    if hasattr(torch._functorch.config, "backward_pass_autocast")  # Older compilers have no such switch.
    else []
)


def uses_cuda_graphs(config: Config) -> bool:
    return config.device.startswith("cuda") and config.compile in GRAPHED_MODES


def apply(config: Config, parts: Parts) -> None:
    if config.compile != "off":
        # Backward runs outside autocast, as in eager mode; the compiler assumes otherwise unless told.
        if BACKWARD_LINES:
            torch._functorch.config.backward_pass_autocast = "off"
        mode = None if config.compile == "on" else config.compile
        parts.wrapped = torch.compile(parts.model if parts.wrapped is None else parts.wrapped, mode=mode)


KEEP_GRADIENTS_LINES = [
    "# before each call of the model that follows a backward of the same step",
    "for weight in model.parameters():",
    "    if weight.grad is not None:",
    "        weight.grad = weight.grad.clone()",
]


def keep_gradients(weights: Iterable[torch.Tensor]) -> None:
    """A CUDA graph leaves the gradients in its own memory, which the next batch's replay overwrites."""
    for weight in weights:
        if weight.grad is not None:
            weight.grad = weight.grad.clone()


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
        mode = "" if config.compile == "on" else f', mode="{config.compile}"'
        recipe.before.append(f"model = torch.compile(model{mode})")
    if uses_cuda_graphs(config):
        # Called for each batch, it would free the gradients that the earlier ones left.
        once = f"  # only before the first of the {config.accumulate} batches" if config.accumulate > 1 else ""
        recipe.each_step.append(f"torch.compiler.cudagraph_mark_step_begin(){once}")


def compiler_state() -> Compiler:
    breaks = counters["graph_break"]
    return Compiler(
        graphs=counters["stats"]["unique_graphs"],
        graph_breaks=sum(breaks.values()),
        first_graph_break=next(iter(breaks), "").partition("\n")[0] or None,
        recompile_limit_hit=any("limit" in reason.partition("\n")[0] for reason in counters["unimplemented"]),
        cuda_graphs_skipped=counters["inductor"]["cudagraph_skips"],
        compile_cache_hits=counters["inductor"]["fxgraph_cache_hit"],
    )
