"""The fields of a Chrome trace event that we use. Decoding skips the rest without building it."""

from msgspec import Raw, Struct, field

_NOTHING = Raw(b"")


class NotATrace(Exception):
    """Why a file cannot be read, and optionally what to do."""


# Numbers are floats, because producers write integers that fit no 64-bit column.
class Args(Struct, gc=False):
    correlation: float = -1.0
    paddle_correlation: float = field(default=-1.0, name="correlation id")
    sequence: float = field(default=-1.0, name="Sequence number")
    forward_thread: float = field(default=0.0, name="Fwd thread id")
    shapes: Raw = field(default=_NOTHING, name="Input Dims")
    types: Raw = field(default=_NOTHING, name="Input type")
    values: Raw = field(default=_NOTHING, name="Concrete Inputs")
    scope: str = field(default="", name="long_name")
    """TensorFlow's full name of an operator: the path of its layer, then `:Type`."""

    name: str | float | None = None
    labels: str | None = None
    """Of a process: for Kineto, `CPU` or the device that it stands for."""

    step: str | float | None = field(default=None, name="step_num")
    bytes: float = field(default=0.0, name="Bytes")
    total: float = field(default=-1.0, name="Total Allocated")
    address: float = field(default=-1.0, name="Addr")
    device_type: float = field(default=0.0, name="Device Type")
    device_id: float = field(default=-1.0, name="Device Id")


class Bare(Struct, gc=False):
    ph: str = ""
    cat: str | None = ""
    name: str = ""
    pid: int | str | None = 0
    tid: int | str | None = 0
    ts: float = float("nan")
    dur: float = float("nan")


NO_ARGS = Args()


class Event(Bare, gc=False):
    args: Args = field(default_factory=lambda: NO_ARGS)
