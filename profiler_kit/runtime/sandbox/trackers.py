"""Keep a trial's runs out of the user's experiment trackers."""

import inspect
from contextlib import suppress
from functools import cache, partial
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from profiler_kit.runtime.sandbox.guards import Guards

QUIET_TRACKERS = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
}

_PROBE_URI = "profkit-probe://"


class _Probed(BaseException):
    """A call of MLflow's client has reached the store that we gave it."""


class _ProbeStore:
    def get_experiment(self, *_: Any, **__: Any) -> None:
        raise _Probed

    get_registered_model = get_experiment


def guards(mlflow_uri: str) -> Guards:
    return {"mlflow": partial(_replace_stores, mlflow_uri), "wandb": _disable_wandb}


def _replace_stores(uri: str, mlflow: ModuleType) -> None:
    """Whichever store the script names, by whatever means, it gets the one at `uri`."""

    def get_store(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if _PROBE_URI in (*args, *kwargs.values()):
            return _ProbeStore()
        # Newer versions may keep traces in a store of their own.
        traces = {"trace_store_uri": uri} if "trace_store_uri" in _parameters(original.__func__) else {}
        return original(store_uri=uri, **traces)

    for registry in ("_tracking_service.registry:TrackingStore", "_model_registry.registry:ModelRegistryStore"):
        module, kind = registry.split(":")
        wrap_function_wrapper(f"mlflow.tracking.{module}", f"{kind}Registry.get_store", get_store)
    # Those names are private, so see that the public client still goes through them. A real store is slow to open.
    client = mlflow.MlflowClient(_PROBE_URI, _PROBE_URI)
    for ask in (client.get_experiment, client.get_registered_model):
        with suppress(_Probed):
            ask("0")
            raise LookupError("its client does not use the store that profkit gives it")


@cache
def _parameters(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)


def _disable_wandb(wandb: ModuleType) -> None:
    if "mode" not in _parameters(wandb.init):
        raise LookupError("init has no parameter mode")
    wrap_function_wrapper(wandb, "init", lambda init, _, args, kwargs: init(*args, **kwargs | {"mode": "disabled"}))
