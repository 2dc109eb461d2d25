"""Does the numerical check pass every built-in model, and catch each with its first layer zeroed?"""

import argparse
from collections import Counter
from typing import Any
from unittest import mock

import torch
from bench_common import SMALL

from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.runtime.backends.pytorch import backend as pytorch
from profiler_kit.runtime.backends.pytorch.settings import for_workloads
from profiler_kit.runtime.worker import builders

VARIANTS: dict[str, dict[str, Any]] = {
    "channels_last": {"memory_format": "channels_last"},
    "bf16": {"precision": "bf16"},
    "bf16-true": {"precision": "bf16-true"},
    "fp16": {"precision": "fp16"},
}
WORDS = {True: "ok", False: "differs", None: "cannot tell"}


def check(config: Config, *, broken: bool) -> Any:
    real = for_workloads.convert

    def zero_first_layer(model: torch.nn.Module, config: Config) -> Any:
        next(module for module in model.modules() if hasattr(module, "weight")).weight.data.zero_()
        return real(model, config)

    pytorch.configure(config, None)
    source = catalog.source_of(config.model)
    workload = builders.build(builders.find_builder(source), source, config)
    with mock.patch.object(for_workloads, "convert", zero_first_layer if broken else real):
        return pytorch.check_numerics(lambda _: workload, config, lambda: None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(catalog.BUILT_IN["torch"]))
    parser.add_argument("--variants", nargs="+", default=["channels_last", "bf16", "bf16-true"], choices=VARIANTS)
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    tally: Counter[str] = Counter()
    for model in options.models:
        for variant in options.variants:
            settings = {"input_shape": (3, 64, 64), **SMALL.get(model, {}), **VARIANTS[variant]}
            config = Config(model=model, inference=options.inference, seed=options.seed, **settings)
            sound, broken = check(config, broken=False), check(config, broken=True)
            tally.update([f"sound: {WORDS[sound.ok]}", f"zeroed: {WORDS[broken.ok]}"])
            used = ", ".join(
                f"{name} {sound.errors[name] or 0:.2g}/{limit:.2g}" for name, limit in sound.limits.items()
            )
            print(f"{model:16}{variant:14}sound {WORDS[sound.ok]:12}zeroed {WORDS[broken.ok]:12}{used}", flush=True)
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    main()
