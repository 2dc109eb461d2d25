"""profkit's figures on a real card against a bare loop's: the step, its memory, and what `watch` costs."""

import argparse
import statistics
import tempfile
import time

from bench_common import in_fresh_process, print_machine
from bench_watch import training

import profiler_kit
from profiler_kit.core import catalog
from profiler_kit.core.config import Config

WORKLOADS = [
    {"model": "resnet50", "batch_size": 128},
    {"model": "resnet50", "batch_size": 128, "precision": "bf16", "memory_format": "channels_last"},
    {"model": "gpt", "batch_size": 128, "precision": "bf16"},
    {"model": "unet", "batch_size": 32},
    {"model": "vit_b_16", "batch_size": 64, "precision": "bf16"},
    {"model": "mobilenet_v2", "batch_size": 8},  # The host sets its pace.
]


def bare(config: Config, seconds: float) -> tuple[float, int]:
    """The mean step of a loop with nothing of profkit's in it, and the allocator's peak."""
    import torch

    from profiler_kit.runtime.worker import builders

    source = catalog.source_of(config.model)
    workload = builders.build(builders.find_builder(source), source, config)
    model, batch = workload.model.cuda(), [each.cuda() for each in workload.batch]
    if config.memory_format == "channels_last":
        model, batch[0] = (each.to(memory_format=torch.channels_last) for each in (model, batch[0]))
    optimizer = (workload.optimizer or (lambda each: torch.optim.SGD(each, lr=0.01)))(model.parameters())

    def step_ms(steps: int) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16, enabled=config.precision == "bf16"):
                loss = workload.loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return 1000 * (time.perf_counter() - started) / steps

    step_ms(3)
    torch.cuda.reset_peak_memory_stats()
    return step_ms(max(3, round(1000 * seconds / step_ms(5)))), torch.cuda.max_memory_allocated()


def workloads(folder: str, seconds: float) -> None:
    print("Over a bare loop's: the step, the peak memory, and the predicted peak")
    for options in WORKLOADS:
        run = profiler_kit.run(
            **options, device="cuda", time=seconds, numerics=False, trace=False, mlflow=False, runs_dir=folder
        )
        (result,), (predicted,) = run.results, profiler_kit.memory(**options, device="cuda").results
        step_ms, peak_bytes = in_fresh_process(bare, result.config, seconds)
        ratios = [
            result.step_ms.mean / step_ms,
            result.peak_memory_bytes / peak_bytes,
            predicted.tensor_memory.peak_bytes / peak_bytes,
        ]
        name = " ".join(map(str, options.values()))
        print(f"{name:32}{step_ms:6.1f} ms {peak_bytes / 1e9:5.2f} GB", *(f"{x:.3f}" for x in ratios), flush=True)


def watching(folder: str, turns: int) -> None:
    """The trace is behind it. The host sets the pace of these steps, so the card hides nothing that `watch` does."""
    for model, steps in (("linear", 250), ("resnet18", 20)):
        with training(model, None, device="cuda") as alone, training(model, folder, device="cuda") as watched:
            pairs = [(alone(steps)["step_s"], watched(steps)["step_s"]) for _ in range(turns)]
        bare_s, watched_s = map(statistics.median, zip(*pairs, strict=True))
        added = f"{1e6 * (watched_s - bare_s):.0f} microseconds, or {watched_s / bare_s - 1:.1%}"
        print(f"{model}: watch adds {added}, to a step of {1000 * bare_s:.2f} ms", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["workloads", "watch"], help="workloads, watch")
    parser.add_argument("--seconds", type=float, default=1.5, help="for each step's figure")
    parser.add_argument("--turns", type=int, default=15, help="of the bare and the watched script")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as folder:
        if "workloads" in options.parts:
            workloads(folder, options.seconds)
        if "watch" in options.parts:
            watching(folder, options.turns)


if __name__ == "__main__":
    main()
