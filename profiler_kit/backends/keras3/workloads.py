"""Set Keras up for a config, and complete what a builder returned."""

from typing import Any

import keras
import numpy as np

from profiler_kit.backends import checks, nests
from profiler_kit.config import Config
from profiler_kit.workload import Workload


def policy_of(config: Config) -> str:
    return f"mixed_{config.dtype}" if config.is_mixed else config.dtype


def configure(config: Config) -> None:
    checks.check_supported(config)
    keras.utils.set_random_seed(config.seed)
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
    if config.input_shape:
        shapes = [checks.laid_out(config.input_shape, config)]
    else:
        shapes = [(config.batch_size, *each.shape[1:]) for each in _declared_inputs(model)]
    if not shapes or any(None in shape for shape in shapes):
        raise checks.no_batch(config)
    dtypes = [each.dtype for each in _declared_inputs(model)] or ["float32"]
    inputs = [
        np.random.standard_normal(shape).astype("float32") if "float" in dtype else np.zeros(shape, dtype)
        for shape, dtype in zip(shapes, dtypes, strict=False)
    ]
    batch = inputs[0] if len(inputs) == 1 else inputs
    workload = Workload(model=model, batch=batch)
    return Workload(model=model, batch=(batch, _targets(model, batch))) if brings_its_loss(workload) else workload


def _declared_inputs(model: Any) -> list[Any]:
    try:
        return list(model.inputs or [])
    except (AttributeError, ValueError):
        return []


def _targets(model: Any, inputs: Any) -> Any:
    """Random targets of the kind that a compiled model's loss takes."""
    sparse = "sparse" in str(getattr(model.loss, "name", model.loss)).lower()

    def like(output: Any) -> np.ndarray:
        shape = tuple(output.shape)
        if sparse:
            return np.random.randint(shape[-1], size=shape[:-1])
        return np.random.uniform(size=shape).astype("float32")

    return keras.tree.map_structure(like, model(keras.tree.map_structure(keras.ops.convert_to_tensor, inputs)))


def applications() -> list[str]:
    """The constructors, without the modules that stand beside them."""
    return [name for name in dir(keras.applications) if name[0].isupper()]
