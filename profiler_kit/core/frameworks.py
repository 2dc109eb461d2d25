"""The frameworks, as far as they can be known without importing them. Outside their folders, only this names them."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Framework:
    backend: str
    """Its folder in `runtime/backends`."""

    models: str
    """The package whose models it trains."""

    imports: tuple[str, ...]
    install: tuple[str, ...]
    """What to give pip for those. The first is the framework's own."""

    compile_modes: tuple[str, ...] = ("off", "on")
    compile: str = "off"
    memory_format: str = "channels_first"
    built_in_layout: bool = True
    """Whether a model is built for its layout, where torch converts one that is already built."""

    threads_code: str = "torch.set_num_threads({})"
    loading_advice: str = "Load in background workers, or decode and resize ahead of time."

    @property
    def on_torch(self) -> bool:
        return "torch" in self.imports


FRAMEWORKS = {
    "torch": Framework(
        backend="pytorch",
        models="torch",
        imports=("torch", "torchvision"),
        install=("torch", "torchvision"),
        compile_modes=("off", "on", "reduce-overhead", "max-autotune"),
        built_in_layout=False,
    ),
    "tensorflow": Framework(
        backend="keras_tensorflow",
        models="keras",
        imports=("tensorflow", "keras"),
        install=("tensorflow",),
        compile_modes=("off", "on", "xla"),
        compile="on",
        memory_format="channels_last",
        threads_code="tf.config.threading.set_intra_op_parallelism_threads({})",
        loading_advice=(
            "Use a tf.data.Dataset whose map() has num_parallel_calls, and end it with prefetch(), or cache() it."
        ),
    ),
    "keras-torch": Framework(
        backend="keras_torch",
        models="keras",
        imports=("keras", "torch", "torchvision"),
        install=("keras", "torch", "torchvision"),
        memory_format="channels_last",
    ),
    "paddle": Framework(
        backend="paddlepaddle",
        models="paddle",
        imports=("paddle",),
        install=("paddlepaddle",),
        threads_code="paddle.base.core.set_num_threads({})",
    ),
}
DEFAULT_FRAMEWORK = "torch"
