"""Predicted memory against the allocator's own record, a 7-billion-parameter prediction, and a product's MFU."""

import argparse
import itertools
import json
import os
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from bench_common import PROFKIT, SMALL, WORKLOADS, in_fresh_process, print_machine

import profiler_kit
from profiler_kit.core import catalog
from profiler_kit.core.config import Config

LLAMA_7B = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "vocab_size": 32000, "max_position_embeddings": 4096,
}  # fmt: skip


def recorded(config: Config) -> tuple[int, int, list[int]]:
    """The peak by torch's profiler, which sees every allocation; the peak as `run` gives it; and the exact parts."""
    import torch

    from profiler_kit.runtime.backends.pytorch import backend
    from profiler_kit.runtime.worker import builders

    source = catalog.source_of(config.model)
    with torch.profiler.profile(profile_memory=True) as profiler:
        step = backend.prepare(builders.build(builders.find_builder(source), source, config), config)
        step.run(str)
        with torch.profiler.record_function("settled"):
            step.run(str)
    events = profiler.profiler.kineto_results.events()
    start = next(each.start_ns() for each in events if each.name() == "settled")
    changes = sorted((each.start_ns(), each.nbytes()) for each in events if each.name() == "[memory]")
    levels = itertools.accumulate(size for _, size in changes)
    peak = max(level for (at, _), level in zip(changes, levels, strict=True) if at >= start)
    memory = step.read_memory().memory
    return peak, memory.peak_bytes, [memory.parameters_bytes, memory.gradients_bytes, memory.optimizer_bytes]


def built_in(models: list[str]) -> None:
    print("predicted peak over: the measured tensors' / the allocator's, which also holds kernels' scratch space")
    predicted = []
    for model in catalog.BUILT_IN["torch"] if models == ["all"] else models:
        how = {"device": "cpu", "threads": 1, "checkpointing": "off,on"}
        # Most CPUs emulate bf16, which takes minutes on the usual inputs.
        small = {"batch_size": 4, "input_shape": (3, 64, 64)} | SMALL.get(model, {})
        predicted += profiler_kit.memory(model, **how).results
        predicted += profiler_kit.memory(model, precision="bf16", **how, **small).results
    for each in predicted:
        memory, config = each.tensor_memory, each.config
        assert memory and memory.peak_bytes, each.message
        allocator, followed, exact = in_fresh_process(recorded, config)
        same = exact == [memory.parameters_bytes, memory.gradients_bytes, memory.optimizer_bytes]
        peak, name = memory.peak_bytes, f"{config.model:16}{config.precision} checkpointing {config.checkpointing:4}"
        ratios = f"{peak / followed:.3f} / {peak / allocator:.3f}"
        print(f"{name}{peak / 1e6:6.0f} MB {ratios} {'exact' if same else 'INEXACT'}", flush=True)


def large(*more: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_7B))
        command = [PROFKIT, "memory", "-m", f"hf:{folder}", "--device", "cuda", "-b", "1", "--arg", "seq_len=2048"]
        started, peak = time.perf_counter(), 0
        with subprocess.Popen([*command, "--precision", "bf16", *more]) as process:
            while process.poll() is None:
                with suppress(psutil.Error):
                    family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                    peak = max(peak, sum(each.memory_full_info().pss for each in family))
                time.sleep(0.5)
    print(f"{time.perf_counter() - started:.0f} s, and {peak / 1e9:.2f} GB over all its processes")


def product() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["XDG_CACHE_HOME"] = folder
        for threads, precision in itertools.product((1, 2), ("fp32", "bf16-true")):
            (result,) = profiler_kit.run(
                f"{WORKLOADS}:product", batch_size=2048, threads=threads, precision=precision, allocator="retain",
                inference=True, time=3, trace=False, mlflow=False, runs_dir=folder,
            ).results  # fmt: skip
            assert result.flops_per_s and result.peak
            print(
                f"a product in {precision}, {threads} thread(s): MFU {result.flops_per_s / result.peak.flops_per_s:.2f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["models", "large", "product"], help="models, large, fit, product")
    parser.add_argument("--models", default="all")
    options = parser.parse_args()
    print_machine()
    parts = {
        "models": lambda: built_in(options.models.split(",")),
        "large": large,
        "fit": lambda: large("--fit", "80GB"),
        "product": product,
    }
    for name in options.parts:
        parts[name]()


if __name__ == "__main__":
    main()
