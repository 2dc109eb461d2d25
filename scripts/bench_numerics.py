"""Does the numerical check pass every built-in model, and catch each with its first layer zeroed?"""

import argparse
from collections import Counter
from typing import Any

from bench_common import SMALL
from same_training import in_process

from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.runtime.worker import builders

VARIANTS: dict[str, dict[str, Any]] = {
    "channels_last": {"memory_format": "channels_last"},
    "bf16": {"precision": "bf16"},
    "bf16-true": {"precision": "bf16-true"},
    "fused": {"optimizer": "fused"},
    "checkpointing": {"checkpointing": "on"},
    "compile": {"compile": "on"},
    "fp16": {"precision": "fp16"},
}
WORDS = {True: "ok", False: "differs", None: "cannot tell"}


def check(config: Config, *, broken: bool) -> Any:
    source = catalog.source_of(config.model)
    return in_process.check(
        lambda: builders.build(builders.find_builder(source), source, config), config, zeroed=broken
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=list(catalog.BUILT_IN["torch"]))
    parser.add_argument(
        "--variants", nargs="+", default=["channels_last", "bf16", "fused", "checkpointing"], choices=VARIANTS
    )
    parser.add_argument("--inference", action="store_true")
    parser.add_argument("--sound-only", action="store_true", help="leave out the zeroed layer")
    parser.add_argument("--seed", type=int, default=42)
    options = parser.parse_args()

    tally: Counter[str] = Counter()
    for model in options.models:
        for variant in options.variants:
            settings = {"input_shape": (3, 64, 64), "batch_size": 2, **SMALL.get(model, {}), **VARIANTS[variant]}
            config = Config(model=model, inference=options.inference, seed=options.seed, **settings)
            sound = check(config, broken=False)
            broken = "not tried" if options.sound_only else WORDS[check(config, broken=True).ok]
            tally.update([f"sound: {WORDS[sound.ok]}", f"zeroed: {broken}"])
            used = ", ".join(
                f"{name} {sound.errors[name] or 0:.2g}/{limit:.2g}" for name, limit in sound.limits.items()
            )
            said = used if sound.ok else sound.message
            print(
                f"{model:16}{variant:14}sound {WORDS[sound.ok]:12}zeroed {broken:12}{said}",
                flush=True,
            )
    print(dict(sorted(tally.items())))


if __name__ == "__main__":
    main()
