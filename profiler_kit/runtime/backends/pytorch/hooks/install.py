"""Put together all that follows a torch script."""

from profiler_kit.core.config import given_to_script
from profiler_kit.core.messages import Watch
from profiler_kit.runtime.backends.pytorch import patches
from profiler_kit.runtime.backends.pytorch.hooks.observer import ScriptObserver
from profiler_kit.runtime.backends.pytorch.hooks.passes import TorchHooks
from profiler_kit.runtime.backends.pytorch.hooks.replays import follow_replays
from profiler_kit.runtime.drivers.steps import StepFinder


def follow(steps: StepFinder, request: Watch) -> TorchHooks:
    """Within `all_or_nothing`, a failure leaves the script with none of the settings."""
    patches.require(patches.HOOKS, patches.COUNTS)
    settings = None
    if request.source or request.config.threads or given_to_script(request.config):
        # Only then, because it imports the compiler.
        from profiler_kit.runtime.backends.pytorch.settings.for_scripts import Settings

        settings = Settings(steps, request.config, request.rounded_to)
    hooks = TorchHooks(steps.loop, steps)
    follow_replays(steps)
    if settings:
        settings.attach(hooks.models)
    steps.loop.observe(ScriptObserver(steps.loop, hooks, settings))
    if settings:
        settings.apply_to_process()  # Last, because it is not undone.
    return hooks
