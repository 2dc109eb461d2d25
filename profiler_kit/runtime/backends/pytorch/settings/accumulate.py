"""`--accumulate`: several batches in each update. The loop that takes the steps applies it."""

from collections.abc import Iterator

from profiler_kit.core.config import Config
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts
from profiler_kit.runtime.backends.pytorch.settings.recipes import Recipe
from profiler_kit.runtime.backends.pytorch.settings.setting import TorchSetting


def check(config: Config) -> None:
    if config.inference and config.accumulate > 1:
        raise Unsupported("--accumulate is for training: inference has no gradients to add up.")


def verify(config: Config, facts: Facts) -> Iterator[str]:
    if config.accumulate > 1 and facts.accumulation != config.accumulate:
        taken = facts.accumulation or 1
        yield f"--accumulate {config.accumulate} was asked for, but an update had {taken} batch(es)."


def write(config: Config, recipe: Recipe) -> None:
    if config.accumulate > 1:
        unsynced = ", all but the last under model.no_sync()" if config.ranks > 1 and config.sharding == "ddp" else ""
        recipe.each_step.append(f"# update after {config.accumulate} batches{unsynced}, each with")
        recipe.each_step.append(f"(loss / {config.accumulate}).backward()")


SETTING = TorchSetting(check=check, verify=verify, write=write)
