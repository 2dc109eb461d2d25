"""The lines that apply a config in a training loop of the user's own."""

import torch
from torch import nn

from profiler_kit.core.config import Config
from profiler_kit.runtime.backends import OPTIMIZERS
from profiler_kit.runtime.backends.pytorch import convert, knobs


def lines(config: Config, model: nn.Module) -> list[str]:
    """Only what differs from a plain fp32 loop over `model`, `optimizer`, `inputs` and `targets`."""
    dtype, device = convert.dtype_of(config), torch.device(config.device).type
    before = knobs.lines(config)
    inside = []
    if config.precision.endswith("-true"):
        before.append(f"model = model.to({dtype})")
        inside.append(f"inputs = inputs.to({dtype})  # floating inputs only")
    if config.memory_format == "channels_last":
        ranks = sorted({parameter.dim() for parameter in model.parameters()} & convert.CHANNELS_LAST.keys())
        layouts = [convert.CHANNELS_LAST[rank] for rank in ranks]
        if len(layouts) == 1:
            before.append(f"model = model.to(memory_format={layouts[0]})")
            inside.append(f"inputs = inputs.to(memory_format={layouts[0]})")
        elif layouts:
            before += [
                f"layouts = {convert.CHANNELS_LAST}",
                "for weight in model.parameters():",
                "    if weight.dim() in layouts:",
                "        weight.data = weight.data.to(memory_format=layouts[weight.dim()])",
            ]
            inside.append("inputs = inputs.to(memory_format=layouts[inputs.dim()])")
    if config.memory_format == "mkldnn":
        if config.inference:
            before += ["from torch.utils.mkldnn import to_mkldnn", f"model = to_mkldnn(model.eval(), {dtype})"]
        cast = dtype if config.inference else ""
        inside.append(f"inputs = inputs.to_mkldnn({cast})")
    if config.optimizer and not config.inference:
        kind, _, fused = config.optimizer.partition("-")
        name, rate = OPTIMIZERS[kind]
        before.append(f"optimizer = torch.optim.{name}(model.parameters(), lr={rate}{fused and ', fused=True'})")
    if config.ranks > 1:
        before += [
            f"# start with torchrun --nproc-per-node {config.ranks}",
            "torch.distributed.init_process_group()",
            "model = torch.nn.parallel.DistributedDataParallel(model)",
        ]
    if config.compile != "off":
        if config.precision in convert.DTYPES and not config.inference:
            before += ["import torch._functorch.config", 'torch._functorch.config.backward_pass_autocast = "off"']
        mode = "" if config.compile == "on" else f', mode="{config.compile}"'
        before.append(f"model = torch.compile(model{mode})")
    if convert.uses_cuda_graphs(config):
        inside.append("torch.compiler.cudagraph_mark_step_begin()")

    outputs = "model(inputs).to_dense()" if config.memory_format == "mkldnn" else "model(inputs)"
    forward = f"outputs = {outputs}" if config.inference else f"loss = criterion({outputs}, targets)"
    if config.precision in convert.DTYPES:
        inside += [f'with torch.autocast("{device}", dtype={dtype}):', f"    {forward}"]
    elif config.memory_format == "mkldnn":
        inside.append(forward)
    if config.uses_scaler:
        before.append(f'scaler = torch.amp.GradScaler("{device}")')
        inside += ["scaler.scale(loss).backward()", "scaler.step(optimizer)", "scaler.update()"]
    return before + (["# in each step:", *inside] if inside else [])
