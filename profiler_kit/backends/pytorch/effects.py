"""Hold what really ran against what the config asked for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.utils import counters

from profiler_kit.backends.pytorch import convert, knobs
from profiler_kit.backends.pytorch.counting import Census
from profiler_kit.config import Config
from profiler_kit.finding import Finding
from profiler_kit.messages import Effects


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
        "loss_scaling": convert.uses_scaler(config),
        **state,
        **(compiler if config.compile != "off" or compiler["graphs"] else {}),
    }
    idle = [
        *_precision(config, applied["dtypes"]),
        *_layout(config, census),
        *_compile(config, compiler),
        *_knobs(config, state),
    ]
    if config.inference and config.optimizer:
        idle.append(f"--optimizer {config.optimizer} changed nothing: inference has no update.")
    if applied["threads"] != config.threads:
        idle.append(f"{config.threads} threads were asked for, but the model's code set {applied['threads']}.")
    if samples is None:
        idle.append(
            f"No input has a batch of {config.batch_size}, so throughput is not given. "
            "Make the batch from the builder's `batch_size`."
        )
    findings = [Finding("setting_had_no_effect", message) for message in idle]
    return Effects(
        applied=applied,
        findings=[*findings, *_compiler_findings(compiler)],
        flops_per_step=census.flops or None,
        flops_left_out=sorted(census.left_out),
    )


def _precision(config: Config, dtypes: dict[str, int]) -> Iterator[str]:
    wanted = str(convert.dtype_of(config)).removeprefix("torch.")
    if dtypes and wanted not in dtypes:
        yield (
            f"{config.precision} was asked for, but the step ran in {' and '.join(dtypes)}. "
            "Look for a cast or an autocast in the model, or a model without matrix products."
        )
    device = torch.device(config.device)
    if config.precision in ("tf32", "fp32-strict") and not knobs.narrow_matmul_exists(device, "high"):
        yield f"{config.precision} is the same as fp32 here: this device has no TF32 arithmetic."


def _layout(config: Config, census: Census) -> Iterator[str]:
    if census.layouts[config.memory_format]:
        return
    if census.layouts:
        ran = " and ".join(census.layouts)
        yield f"{config.memory_format} was asked for, but every convolution ran in {ran}."
    elif config.memory_format != "channels_first":
        yield f"{config.memory_format} changed nothing: the step has no convolution that it applies to."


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
