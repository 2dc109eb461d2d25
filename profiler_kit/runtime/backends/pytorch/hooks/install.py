"""Put together all that follows a torch script."""

from collections.abc import Callable
from typing import Any

from profiler_kit.core.config import given_to_script
from profiler_kit.core.messages import Watch
from profiler_kit.runtime import faults
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.hooks.observer import ScriptObserver
from profiler_kit.runtime.backends.pytorch.hooks.passes import TorchHooks
from profiler_kit.runtime.backends.pytorch.hooks.replays import follow_replays
from profiler_kit.runtime.drivers.steps import StepFinder


def before_loader_worker(call: Callable[[], None]) -> None:
    """In each process that becomes a DataLoader's worker, however it was started."""

    def work(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        call()
        original(*args, **kwargs)

    patches.patch("torch.utils.data._utils.worker._worker_loop", faults.observing(work))


def follow(steps: StepFinder, request: Watch) -> TorchHooks:
    """Within `all_or_nothing`, a failure leaves the script with none of the settings."""
    patches.require(patches.HOOKS, patches.COUNTS)
    settings = None
    if request.source or request.config.threads or given_to_script(request.config):
        from profiler_kit.runtime.backends.pytorch.settings.for_scripts import Settings

        settings = Settings(steps, request.config, request.sampling, request.source.edits if request.source else None)
    hooks = TorchHooks(steps.loop, steps)
    follow_replays(steps)
    if settings:
        settings.attach(hooks.models)
    steps.loop.observe(ScriptObserver(steps.loop, hooks, settings, request))
    if settings:
        settings.apply_to_process()  # Last, because it is not undone.
    return hooks
