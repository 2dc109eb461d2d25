"""What TensorFlow finds on this machine, its process-wide settings, and its errors."""

import re

import keras
import tensorflow as tf

from profiler_kit.core import values
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Status
from profiler_kit.core.messages import Machine
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.keras3 import workloads
from profiler_kit.runtime.backends.keras_tensorflow.device import cards

GRAPPLER = ("layout_optimizer", "remapping", "constant_folding", "arithmetic_optimization")
SWITCHES = ("deterministic", *(f"grappler.{name}" for name in GRAPPLER))


def describe() -> Machine:
    for gpu in tf.config.list_physical_devices("GPU"):
        # Without this, the first question about a card reserves all its memory.
        tf.config.experimental.set_memory_growth(gpu, True)
    gpus = [{"device": f"cuda:{index}", **card} for index, card in enumerate(cards())]
    build = tf.sysconfig.get_build_info()
    return Machine(
        devices={gpu["device"]: gpu["name"] for gpu in gpus},
        classifiers=workloads.applications(),
        environment={
            "tensorflow": tf.__version__,
            "keras": keras.__version__,
            "tensorflow_cuda": build.get("cuda_version") if gpus else None,
            "tensorflow_cudnn": build.get("cudnn_version") if gpus else None,
            "gpus": gpus,
        },
        advice={"cuda": "Install tensorflow[and-cuda] and check `nvidia-smi`", "mps": "Use torch or keras-torch"},
    )


def given(config: Config) -> dict[str, bool]:
    names = {values.pick(key, SWITCHES, "--set key for tensorflow"): value for key, value in config.set.items()}
    return {name: values.boolean(value, name) for name, value in names.items()}


def configure(config: Config, memory_limit_bytes: int | None) -> None:
    """Apply the process-wide settings. This must come before TensorFlow's first operator."""
    chosen = []
    if config.device != "cpu":
        chosen = [tf.config.list_physical_devices("GPU")[int(config.device.partition(":")[2] or 0)]]
    tf.config.set_visible_devices(chosen, "GPU")
    for gpu in chosen:
        if memory_limit_bytes:
            limit = tf.config.LogicalDeviceConfiguration(memory_limit=memory_limit_bytes >> 20)
            tf.config.set_logical_device_configuration(gpu, [limit])
        else:
            tf.config.experimental.set_memory_growth(gpu, True)
    tf.config.threading.set_intra_op_parallelism_threads(config.thread_count)
    # Operators that run side by side would take cores beyond the threads that another framework is given.
    tf.config.threading.set_inter_op_parallelism_threads(min(2, config.thread_count))
    tf.config.experimental.enable_tensor_float_32_execution(config.precision != "fp32-strict")
    settings = given(config)
    if settings.pop("deterministic", False):
        tf.config.experimental.enable_op_determinism()
    tf.config.optimizer.set_experimental_options({name.partition(".")[2]: value for name, value in settings.items()})
    workloads.configure(config)
    checks.check_axes(config)


def explain(error: BaseException, config: Config) -> tuple[Status, str] | None:
    if isinstance(error, tf.errors.ResourceExhaustedError):
        return "out_of_memory", "Out of memory. Try a smaller --batch-size."
    text = " ".join(str(error).split())
    no_kernel = isinstance(error, tf.errors.UnimplementedError) or (
        isinstance(error, tf.errors.OpError)
        and re.search(
            r"No OpKernel|No registered '\w+' OpKernel|Could not find device for node|only supports NHWC", text
        )
    )
    if no_kernel and not config.is_reference:
        reason = re.search(r"[^.}\]]*(?:OpKernel|only support|not (?:yet )?(?:implement|support))[^.{\[]*", text)
        return (
            "unsupported",
            f"TensorFlow has no kernel for this config: {(reason[0] if reason else text)[:300].strip()}.",
        )
    return None
