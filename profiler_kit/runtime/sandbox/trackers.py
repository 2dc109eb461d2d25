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

_used: set[str] = set()


class _Probed(BaseException):
    """A call of MLflow's client has reached the store that we gave it."""


class _ProbeStore:
    def get_experiment(self, *_: Any, **__: Any) -> None:
        raise _Probed

    get_registered_model = get_experiment


def guards(mlflow_uri: str) -> Guards:
    """The variables alone would not do: a script's own arguments, such as `mode="async"`, override them."""
    return {
        "mlflow": partial(_replace_stores, mlflow_uri),
        "wandb": lambda wandb: _force(wandb, "init", "W&B", mode="disabled"),
        "comet_ml": _disable_comet,
        "neptune": _disable_neptune,
        "neptune_scale": lambda neptune: _force(neptune.Run, "__init__", "Neptune", mode="disabled"),
        "clearml": _keep_clearml_offline,
    }


def remarks() -> list[str]:
    """What to say of the trackers that this process has used so far."""
    said = "A trial does not pay for logging to {}, so the real run may be slower. `profkit watch` times that."
    return [said.format(" and ".join(sorted(_used)))] if _used else []


def _replace_stores(uri: str, mlflow: ModuleType) -> None:
    """Whichever store the script names, by whatever means, it gets the one at `uri`."""

    def get_store(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        if _PROBE_URI in (*args, *kwargs.values()):
            return _ProbeStore()
        _used.add("MLflow")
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


def _force(owner: Any, name: str, tracker: str, **forced: Any) -> None:
    """Call a function with these arguments, whatever the script gives."""
    if missing := forced.keys() - _parameters(getattr(owner, name)):
        raise LookupError(f"{name} has no parameter {missing.pop()}")

    def call(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        _used.add(tracker)
        return original(*args, **kwargs if kwargs.get("mode") == "read-only" else kwargs | forced)

    wrap_function_wrapper(owner, name, call)


def _disable_comet(comet: ModuleType) -> None:
    for experiment in (comet.Experiment, comet.OfflineExperiment):
        _force(experiment, "__init__", "Comet", disabled=True)


def _disable_neptune(neptune: ModuleType) -> None:
    for container in (neptune.Run, neptune.Project, neptune.Model, neptune.ModelVersion):
        _force(container, "__init__", "Neptune", mode="debug")


def _keep_clearml_offline(clearml: ModuleType) -> None:
    clearml.Task.set_offline(True)
    if not clearml.Task.is_offline():
        raise LookupError("it does not go offline")
    wrap_function_wrapper(clearml.Task, "set_offline", lambda *_: None)
    _force(clearml.Task, "init", "ClearML")
