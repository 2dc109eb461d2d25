"""What an event is, in each producer's words."""

import re

from profiler_kit.traces.columns import Role, Track

_CATEGORIES = {
    "cpu_op": Role.OPERATOR,
    "user_annotation": Role.RANGE,
    "cuda_runtime": Role.RUNTIME,
    "cuda_driver": Role.RUNTIME,
    "xpu_runtime": Role.RUNTIME,
    "cudaruntime": Role.RUNTIME,
    "profilestep": Role.STEP,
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
_EAGER = "EagerLocalExecute: "
# These wrap each eager operator, and would leave it no time of its own.
_TENSORFLOWS_OWN = re.compile(
    r"TFE_|Eager(Kernel)?Execute|KernelAndDevice|ValidateInputType|ExecutorState|ExecutorDone|Memory(De|A)|end: "
)
_DEVICE_LABEL = re.compile(r"(?!CPU)[A-Z]{3,4}( \d+)?")
_HLO = re.compile(r"%?([\w.-]+?)(\.\d+)*( = |$)")
_HLO_CONTROL_FLOW = re.compile(r"while|cond|conditional|call")
_PADDLE_THREAD = re.compile(r"(\d+)\((?:Python|C\+\+)\)")
_PADDLE_LENGTH = re.compile(r"\[[\d.]+ [mun]?s\]$")
_PADDLE_PHASES = {"Backward": "backward", "Optimization": "update", "Dataloader": "data"}


def thread_of(tid: object) -> str:
    """Paddle splits each thread into its Python and its C++ half."""
    return found[1] if (found := _PADDLE_THREAD.fullmatch(str(tid))) else str(tid)


def device_of(process: str, label: str) -> str | None:
    """The device that a process of the trace stands for, if any."""
    if "/device:" in process:
        return process.partition("/device:")[2].replace(":", " ")
    return process if process == "Ascend Hardware" else label if _DEVICE_LABEL.fullmatch(label) else None


def _paddles(category: str, name: str) -> tuple[Role, str]:
    if category in _PADDLE_PHASES:
        return Role.RANGE, _PADDLE_PHASES[category]
    if category == "Forward":
        return Role.RANGE, f"{name}.forward"
    # A static graph's backward node only waits, while other threads run its operators.
    if category == "PythonUserDefined" or "Dy2St" in name:
        return Role.RANGE, name
    if category == "Operator":
        return Role.OPERATOR, re.sub(r"^Global_|^pd_op\.| dygraph$", "", name)
    return _CATEGORIES.get(category.lower(), Role.IGNORED), name


def classify(category: str, name: str, track: Track, scoped: bool) -> tuple[Role, str]:
    """The role, and the name to show. `scoped` says that the event is one of TensorFlow's operators."""
    if name.endswith("s]") and (length := _PADDLE_LENGTH.search(name)):
        return _paddles(category, name[: length.start()])
    role = _CATEGORIES.get(category.lower())
    if role is None and track.device:
        return _on_device(name, track)
    if role is None and "/host:" in track.process_name:
        if _TENSORFLOWS_OWN.match(name):
            return Role.IGNORED, name
        scoped, name = scoped or name.startswith(_EAGER), name.removeprefix(_EAGER)
        scoped = scoped and not name.startswith(("__inference_", "__forward_"))  # A whole function is no operator.
    if role is None:
        role = Role.RANGE if "/host:" in track.process_name and not scoped else Role.OPERATOR
    if category == "Operator" and _OLD_RANGE.match(name):
        role = Role.RANGE
    if role in (Role.RANGE, Role.OPERATOR):
        if _STEP.match(name):
            return Role.STEP, name
        if name.startswith(_COMPILED):  # On a CPU its generated kernels have no events of their own.
            return Role.OPERATOR, "compiled graph"
    return role, name


def _on_device(name: str, track: Track) -> tuple[Role, str]:
    """The other lines of a device restate the ones that hold its work."""
    if track.thread_name.startswith("Stream #"):
        return {"Memcpy": Role.COPY, "Memset": Role.SET}.get(name[:6], Role.KERNEL), name
    if track.thread_name == "XLA Ops" and str(track.device).startswith("TPU"):
        # An event's name is the instruction's whole text, and a loop's event holds those of its body.
        name = found[1] if (found := _HLO.match(name)) else name
        return Role.DEVICE_RANGE if _HLO_CONTROL_FLOW.fullmatch(name) else Role.KERNEL, name
    return Role.DEVICE_RANGE, name
