"""What the parent and its workers say to each other, on a private socket."""

import socket
from typing import Any

from msgspec import Struct, msgpack

from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config, Plan
from profiler_kit.core.finding import Finding
from profiler_kit.core.result import Block, Code, Memory, Numerics, PhaseEstimate, Status, WarmUp

SCRATCH_VARIABLE = "PROFKIT_SCRATCH"
"""Names the run's folder for temporary files, which the parent removes."""


class Message(Struct, tag=True):
    pass


class Launch(Message):
    """To a launcher: start a worker. The worker's socket follows this message."""

    log: str


class Launched(Message):
    pid: int


class Reap(Message):
    """To a launcher: end a worker and all that it started."""

    pid: int


class Reaped(Message):
    exit_code: int
    """Negative for a signal."""


class Describe(Message):
    """To a worker: what does this machine offer?"""


class Machine(Message):
    devices: dict[str, str]
    """Each device's name, best first."""

    classifiers: list[str]
    environment: dict[str, Any]
    advice: dict[str, str] = {}
    """For each kind of device that is absent, why it may be."""


class Validate(Message):
    """To a worker: find the builder and check the configs against it, without building."""

    source: Source
    configs: list[Config]


class Valid(Message):
    code: Code


class Start(Message):
    """To a worker: build the workload, take the first step and warm up."""

    source: Source
    config: Config
    warmup: int | None
    memory_limit_bytes: int | None = None


class Ready(Message):
    warm_up: WarmUp
    memory: Memory
    built_at: float
    build_s: float
    parameters: int
    input_shapes: list[list[int]]
    samples_per_step: int | None
    tokens_per_step: int | None
    recipe: list[str]
    loader: dict[str, Any] | None = None
    """Where the workload has `batches`, the settings that its loader shows."""


class Time(Message):
    steps: int
    lead_steps: int = 0


class Timed(Message):
    block: Block
    memory: Memory


class EstimatePhases(Message):
    """To a worker whose step is timed whole, after timing."""


class Estimated(Message):
    estimate: PhaseEstimate


class ReadBack(Message):
    """To a worker, after timing: what really ran?"""


class Effects(Message):
    applied: dict[str, Any]
    findings: list[Finding]
    flops_per_step: int | None = None
    flops_left_out: list[str] = []


class Trace(Message):
    path: str
    xspace_path: str
    """Where a profiler that writes XSpace leaves it for TensorBoard."""

    steps: int
    with_stack: bool
    timed_step_ms: float | None
    """Written into the trace, so that it can say how much tracing slowed the step."""


class Traced(Message):
    pass


class CheckNumerics(Message):
    source: Source
    config: Config


class Checked(Message):
    numerics: Numerics


class Alive(Message):
    """A sign of progress during a long request."""


class Failed(Message):
    status: Status
    message: str
    traceback: str | None = None
    bad_usage: bool = False
    hint: str | None = None


class Watch(Struct):
    """To a watched script, in its environment."""

    descriptor: int
    plan: Plan
    trace: Trace


class Began(Message):
    """From a watched loop, after its first step."""

    first_step_ms: float
    settings: dict[str, Any] = {}
    """The fields of its config that could be read."""

    applied: dict[str, Any] = {}
    environment: dict[str, Any] = {}
    remarks: list[str] = []
    world_size: int = 1
    device_name: str | None = None
    parameters: int | None = None
    outer_run: tuple[str, str] | None = None
    """The tracking URI and the id of the active MLflow run."""


class Stepped(Message):
    """From a watched loop: its latest steps."""

    block: Block
    memory: Memory
    warming_up: bool
    evaluation_ms: float = 0.0
    skipped: int = 0
    compiled: int = 0
    """Skipped and compiled steps are counted here, and are not in the block."""


class Remark(Message):
    """From a watched loop: something for the report to say."""

    text: str


_decoder = msgpack.Decoder(
    Launch | Launched | Reap | Reaped | Describe | Machine | Validate | Valid | Start | Ready | Time | Timed
    | EstimatePhases | Estimated | ReadBack | Effects | Trace | Traced | CheckNumerics | Checked | Alive | Failed
    | Began | Stepped | Remark
)  # fmt: skip


def send(channel: socket.socket, message: Message) -> None:
    body = msgpack.encode(message)
    channel.sendall(len(body).to_bytes(8) + body)


def receive(channel: socket.socket) -> Message:
    """Block for the next message. Raises EOFError once the other side is gone."""
    size = int.from_bytes(_read(channel, 8))
    return _decoder.decode(_read(channel, size))


def _read(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (chunk := channel.recv(min(size - len(data), 1 << 20))):
            raise EOFError
        data += chunk
    return data
