"""Set Keras up for a config, and complete what a builder returned."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.backends import checks, nests


def policy_of(config: Config) -> str:
    return f"mixed_{config.dtype}" if config.is_mixed else config.dtype


def configure(config: Config) -> None:
    checks.check_supported(config)
    keras.utils.set_random_seed(config.seed or 0)
    keras.mixed_precision.set_global_policy(policy_of(config))
    keras.config.set_image_data_format(config.memory_format)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) or bool(keras.ops.is_tensor(value))


def floating(nest: Any) -> list[Any]:
    return [each for each in nests.leaves(nest, is_array) if "float" in keras.backend.standardize_dtype(each.dtype)]


def brings_its_loss(workload: Workload) -> bool:
    return workload.loss is None and getattr(workload.model, "compiled", False)


def as_workload(built: Any, config: Config) -> Workload:
    model = checks.model_of(built, config, keras.Layer)
    if isinstance(built, Workload):
        return built
    declared = _declared_inputs(model)
    if declared is None or (config.input_shape and len(keras.tree.flatten(declared)) == 1):
        if config.input_shape is None:
            raise checks.no_batch(config)
        dtype = "float32" if declared is None else keras.tree.flatten(declared)[0].dtype
        batch = _random(checks.laid_out(config.input_shape, config), dtype)
        batch = batch if declared is None else keras.tree.pack_sequence_as(declared, [batch])
    elif config.input_shape:
        hint = "Leave it out, or return Workload(model=..., batch=...)."
        raise ProfkitError(f"{config.model} has several inputs, and --input-shape gives one shape.", hint)
    elif any(None in each.shape[1:] for each in keras.tree.flatten(declared)):
        raise checks.no_batch(config)
    else:
        batch = keras.tree.map_structure(lambda each: _random((config.samples, *each.shape[1:]), each.dtype), declared)
    workload = Workload(model=model, batch=batch)
    return Workload(model=model, batch=(batch, _targets(model, batch))) if brings_its_loss(workload) else workload


def _declared_inputs(model: Any) -> Any:
    try:
        return model.inputs[0] if isinstance(model, keras.Sequential) else model.input
    except (AttributeError, ValueError):
        return None


def _random(shape: tuple[int, ...], dtype: str) -> np.ndarray:
    # An id of 1 is in every vocabulary, and 0 may be a mask's padding.
    return np.random.standard_normal(shape).astype("float32") if "float" in dtype else np.ones(shape, dtype)


def _targets(model: Any, inputs: Any) -> Any:
    """Random targets of the kind that each of a compiled model's losses takes."""
    outputs = model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs))
    flat, losses = keras.tree.flatten(outputs), model.loss
    if isinstance(losses, Mapping):
        losses = [
            losses.get(name) for name in (sorted(outputs) if isinstance(outputs, Mapping) else model.output_names)
        ]
    elif not isinstance(losses, list | tuple):
        losses = [losses] * len(flat)

    def like(output: Any, loss: Any) -> np.ndarray:
        shape = tuple(output.shape)
        if "sparse" in str(getattr(loss, "name", loss)).lower():
            return np.random.randint(shape[-1], size=shape[:-1])
        return np.random.uniform(size=shape).astype("float32")

    return keras.tree.pack_sequence_as(outputs, list(map(like, flat, losses)))


def applications() -> list[str]:
    """The constructors, without the modules that stand beside them."""
    return [name for name in dir(keras.applications) if name[0].isupper()]
