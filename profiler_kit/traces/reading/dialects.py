"""What an event is, in each producer's words."""

import re

from profiler_kit.traces.columns import Role

_CATEGORIES = {
    "cpu_op": Role.OPERATOR,
    "user_annotation": Role.RANGE,
    "cuda_runtime": Role.RUNTIME,
    "cuda_driver": Role.RUNTIME,
    "runtime": Role.RUNTIME,
    "kernel": Role.KERNEL,
    "gpu_memcpy": Role.COPY,
    "memcpy": Role.COPY,
    "gpu_memset": Role.SET,
    "memset": Role.SET,
    "gpu_user_annotation": Role.DEVICE_RANGE,
    "cuda_sync": Role.DEVICE_RANGE,
    "python_function": Role.PYTHON,
    "trace": Role.IGNORED,
    "overhead": Role.IGNORED,
    "cuda_profiler_range": Role.IGNORED,
}
# Kineto before 2022 filed ranges under "Operator".
_OLD_RANGE = re.compile(r"ProfilerStep#|Optimizer\.|enumerate\(|## |nccl:|gloo:|\w+DataParallel\.|(for|back)ward$")
_COMPILED = "## Call CompiledFxGraph"
_STEP = re.compile(r"Profiler?Step#\d+")


def classify(category: str, name: str, process: str, thread: str, scoped: bool) -> tuple[Role, str]:
    """The role, and the name to show. `scoped` says that the event is one of TensorFlow's operators."""
    role = _CATEGORIES.get(category.lower())
    if role is None:
        role = _by_place(name, process, thread, scoped)
    if category == "Operator" and _OLD_RANGE.match(name):
        role = Role.RANGE
    if role in (Role.RANGE, Role.OPERATOR):
        if _STEP.match(name):
            return Role.STEP, name
        if name.startswith(_COMPILED):  # On a CPU its generated kernels have no events of their own.
            return Role.OPERATOR, "compiled graph"
    return role, name


def _by_place(name: str, process: str, thread: str, scoped: bool) -> Role:
    if "/device:" in process:
        # The other lines of a device restate its streams.
        if not thread.startswith("Stream #"):
            return Role.DEVICE_RANGE
        return {"Memcpy": Role.COPY, "Memset": Role.SET}.get(name[:6], Role.KERNEL)
    return Role.RANGE if "/host:" in process and not scoped else Role.OPERATOR
