"""The frameworks, as far as they can be known without importing them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Framework:
    backend: str
    """Its module in `backends`."""

    imports: tuple[str, ...]
    install: str
    """What to give pip for those."""

    compile_modes: tuple[str, ...]
    threads_code: str
    compile: str = "off"
    memory_format: str = "channels_first"
    built_in_layout: bool = True
    """Whether a model is built for its layout, where torch converts one that is already built."""


_TORCH_THREADS = "torch.set_num_threads({})"

FRAMEWORKS = {
    "torch": Framework(
        backend="pytorch",
        imports=("torch", "torchvision"),
        install="torch torchvision",
        compile_modes=("off", "on", "reduce-overhead", "max-autotune"),
        threads_code=_TORCH_THREADS,
        built_in_layout=False,
    ),
    "tensorflow": Framework(
        backend="keras_tensorflow",
        imports=("tensorflow", "keras"),
        install="tensorflow",
        compile_modes=("off", "on", "xla"),
        threads_code="tf.config.threading.set_intra_op_parallelism_threads({})",
        compile="on",
        memory_format="channels_last",
    ),
    "keras-torch": Framework(
        backend="keras_torch",
        imports=("keras", "torch", "torchvision"),
        install="keras torch torchvision",
        compile_modes=("off", "on"),
        threads_code=_TORCH_THREADS,
        memory_format="channels_last",
    ),
    "paddle": Framework(
        backend="paddlepaddle",
        imports=("paddle",),
        install="paddlepaddle",
        compile_modes=("off", "on"),
        threads_code="paddle.base.core.set_num_threads({})",
    ),
}
