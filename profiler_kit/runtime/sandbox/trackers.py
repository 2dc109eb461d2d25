"""Keep a trial's runs out of the user's experiment trackers."""

from functools import partial
from types import ModuleType

from wrapt import wrap_function_wrapper

from profiler_kit.runtime.sandbox.guards import Guards

QUIET_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}


def guards(mlflow_uri: str) -> Guards:
    return {"mlflow": partial(_replace_stores, mlflow_uri), "wandb": _disable_wandb}


def _replace_stores(uri: str, mlflow: ModuleType) -> None:
    """Whichever store the script names, by whatever means, it gets the one at `uri`."""
    for registry in ("_tracking_service.registry:TrackingStore", "_model_registry.registry:ModelRegistryStore"):
        module, kind = registry.split(":")
        wrap_function_wrapper(f"mlflow.tracking.{module}", f"{kind}Registry.get_store", lambda get, *_: get(uri))


def _disable_wandb(wandb: ModuleType) -> None:
    wrap_function_wrapper(wandb, "init", lambda init, _, args, kwargs: init(*args, **kwargs | {"mode": "disabled"}))
