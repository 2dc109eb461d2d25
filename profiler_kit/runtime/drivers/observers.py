"""Choose the observer for a loop that no hook of ours follows."""

import sys

from profiler_kit.runtime.drivers.observer import Observer


def observer_of_imports() -> Observer:
    """The observer for the framework that is imported. With two, it is torch's unless Keras says otherwise."""
    keras = sys.modules.get("keras")
    keras_on_tensorflow = keras and keras.backend.backend() == "tensorflow"
    if sys.modules.get("torch") and ("torch._dynamo" in sys.modules or not keras_on_tensorflow):
        from profiler_kit.runtime.backends.pytorch.observer import TorchObserver

        observer = TorchObserver()
        observer.find_optimizers()
        return observer
    if sys.modules.get("tensorflow"):
        from profiler_kit.runtime.backends.keras_tensorflow.observer import TensorFlowObserver

        return TensorFlowObserver()
    return Observer()
