"""Hold what really ran against what the config asked for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.utils import counters

from profiler_kit.core.config import Config
from profiler_kit.core.finding import Finding
from profiler_kit.core.messages import Effects
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import convert, knobs
from profiler_kit.runtime.backends.pytorch.counting import Census


def compiler_state() -> dict[str, Any]:
    breaks = counters["graph_break"]
    return {
        "graphs": counters["stats"]["unique_graphs"],
        "graph_breaks": sum(breaks.values()),
        "first_graph_break": next(iter(breaks), "").partition("\n")[0] or None,
        "recompile_limit_hit": any("limit" in reason.partition("\n")[0] for reason in counters["unimplemented"]),
        "cuda_graphs_skipped": counters["inductor"]["cudagraph_skips"],
        "compile_cache_hits": counters["inductor"]["fxgraph_cache_hit"],
    }


def judge(config: Config, census: Census, compiler: dict[str, Any], optimizer: Any, samples: int | None) -> Effects:
    state = knobs.read()
    applied = {
        "dtypes": dict(census.heavy_dtypes or census.all_dtypes),
        "layouts": dict(census.layouts),
        "threads": torch.get_num_threads(),
        "optimizer": optimizer and type(optimizer).__name__,
        "fused": optimizer and bool(optimizer.defaults.get("fused")),
        "loss_scaling": config.uses_scaler,
        **state,
        **(compiler if config.compile != "off" or compiler["graphs"] else {}),
    }
    idle = [
        *checks.without_effect(config, applied["dtypes"], census.layouts, samples),
        *_compile(config, compiler),
        *_knobs(config, state),
    ]
    if config.precision in ("tf32", "fp32-strict") and not knobs.narrow_matmul_exists(
        torch.device(config.device), "high"
    ):
        idle.append(f"{config.precision} is the same as fp32 here: this device has no TF32 arithmetic.")
    if applied["threads"] != config.threads:
        idle.append(f"{config.threads} threads were asked for, but the model's code set {applied['threads']}.")
    return Effects(
        applied=applied,
        findings=[*checks.as_findings(*idle), *_compiler_findings(compiler)],
        flops_per_step=census.flops or None,
        flops_left_out=sorted(census.left_out),
    )


def _compile(config: Config, compiler: dict[str, Any]) -> Iterator[str]:
    if config.compile == "off":
        if compiler["graphs"]:
            yield "--compile is off, but the model's own code calls torch.compile, so this is no eager time."
    elif not compiler["graphs"]:
        yield "Nothing was compiled, so this is an eager time. `loss` must call the model that it is given."
    elif config.compile == "reduce-overhead" and not convert.uses_cuda_graphs(config):
        yield "reduce-overhead is the same as --compile on here: CUDA graphs need an NVIDIA GPU."
    elif convert.uses_cuda_graphs(config) and compiler["cuda_graphs_skipped"]:
        yield f"CUDA graphs were skipped {compiler['cuda_graphs_skipped']} time(s). The worker's log says why."


def _knobs(config: Config, state: dict[str, Any]) -> Iterator[str]:
    device = torch.device(config.device)
    given = knobs.given(config)
    for name, value in knobs.wanted(config).items():
        if state[name] is not None and state[name] != value:
            yield f"{name} was set to {value}, but the model's code changed it to {state[name]}."
        elif name not in given:
            continue
        elif knobs.KNOBS[name].cuda_only and device.type != "cuda":
            yield f"{name} changed nothing: it applies to NVIDIA GPUs only."
        elif name == "mkldnn.enabled" and device.type != "cpu":
            yield f"{name} changed nothing: it applies to CPUs only."
        elif value in ("high", "medium") and not knobs.narrow_matmul_exists(device, value):
            yield f"{name}={value} changed nothing: this device lacks the arithmetic that it allows."


def _compiler_findings(compiler: dict[str, Any]) -> Iterator[Finding]:
    if compiler["recompile_limit_hit"]:
        yield Finding(
            "recompiled",
            "torch.compile hit its limit of recompilations, and part of the model now runs eager. "
            "Add --env TORCH_LOGS=recompiles and read the worker's log.",
        )
    if compiler["graph_breaks"]:
        yield Finding(
            "graph_breaks",
            f"The compiled model has {compiler['graph_breaks']} graph break(s); the first is: "
            f"{compiler['first_graph_break']}. Add --env TORCH_LOGS=graph_breaks and read the worker's log.",
        )
