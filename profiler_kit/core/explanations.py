"""What is found in a trace. `step_ms` and `phase_ms` are means per step; all else covers the whole trace."""

import re
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from profiler_kit.core.lines import Line
from profiler_kit.core.peaks import Peak

SCHEMA_VERSION = 1
COMMUNICATION = "communication"
QUEUED = "queued"
"""Why a GPU was idle, where its next work was already launched."""


class Finding(Struct, frozen=True, omit_defaults=True):
    """A diagnosis. `code` is for scripts, and `message` gives the evidence and the next thing to try."""

    code: str
    message: str
    file: str | None = None
    line: int | None = None
    """Its place in the user's code, if it has one."""


class Operator(Struct, kw_only=True):
    name: str
    calls: int
    self_ms: float
    """On the host, without the operators and runtime calls inside it."""

    device_ms: float | None
    """The device work that it launched itself. None without a GPU."""

    phase_ms: dict[str, float] = {}
    """Its time in each phase, on the trace's `basis`."""

    kind: str | None = None
    """The kind of work that most of its time is."""


class Shape(Struct, kw_only=True):
    """An operator's calls on one set of input shapes."""

    name: str
    shapes: str
    calls: int
    self_ms: float
    device_ms: float | None


class Kind(Struct, kw_only=True):
    """All work of one kind, such as convolution, in one phase."""

    kind: str
    phase: str
    ms: float


LOSS_MODULE, COMMUNICATION_MODULE = "(loss)", "(communication)"
"""The names under which work that belongs to no module is listed among the modules."""


class Module(Struct, kw_only=True):
    """A module's operator time, with that of the modules inside it."""

    name: str
    type: str | None = None
    parent: str | None = None
    forward_ms: float
    backward_ms: float


class Kernel(Struct, kw_only=True):
    name: str
    kind: str
    calls: int
    total_ms: float


class Gap(Struct, kw_only=True):
    at_ms: float
    ms: float
    host: str
    """What the host was doing."""


class Gpu(Struct, kw_only=True):
    """One device's timeline, or all of them laid over each other."""

    name: str
    device: str | None = None
    card: str | None = None
    """The two parts of `name`, such as "GPU 0" and "NVIDIA A100". Older runs have only `name`."""

    kernel_count: int
    kernel_ms: float
    busy_ms: float
    """The union of kernels, copies and sets."""

    span_ms: float
    communication_ms: float
    exposed_communication_ms: float
    """Communication with no computation beside it."""

    exposed_copy_ms: float
    """Copies with neither computation nor communication beside them."""

    idle_ms: dict[str, float]
    """By the host's phase, or `queued` where the next work was already launched."""

    gaps: list[Gap]


class Holder(Struct, frozen=True):
    operator: str
    bytes: int


class MemoryUse(Struct, kw_only=True):
    device: str
    peak_bytes: int
    absolute: bool
    """False where only tensors made during the trace are counted, which leaves out the weights."""

    peak_phase: str
    peak_operator: str | None
    peak_module: str | None
    holders: list[Holder]
    """Which operators made the tensors that are alive at the peak."""

    series: list[tuple[float, int]]
    """Milliseconds and bytes through the step that holds the peak."""

    phases: list[tuple[str, float, float]]
    """Each phase's start and end in that step."""


class RooflineRow(Struct, kw_only=True):
    """An operator's calls on one set of inputs."""

    name: str
    shapes: list[list[int]]
    precision: str
    """The arithmetic whose peak it is held against."""

    calls: int
    flops: int
    bytes: int
    """Both for one call."""

    time_ms: float
    floor_ms: float | None = None
    """The least time that the peaks allow for all its calls. None without a peak."""

    bound: Literal["compute", "memory"] | None = None
    misaligned: list[int] = []
    """The lengths of a half-precision product that are no multiple of 8."""

    @property
    def to_win_ms(self) -> float:
        return 0.0 if self.floor_ms is None else max(0.0, self.time_ms - self.floor_ms)


class Roofline(Struct, kw_only=True):
    peak: Peak | None
    """For the precision that does most of the FLOPs. None for a CPU or an unknown card, unless it was given."""

    coverage: float
    """The share of all device time, or without a GPU of all operator time, that the rows account for."""

    operators: list[RooflineRow]
    """With the most to win first."""


def shapes_text(shapes: str) -> str:
    """`[[4, 3, 8], [3]]` as `4x3x8, 3`."""
    return ", ".join(size.replace(", ", "x") for size in re.findall(r"\[([^\[\]]+)\]", shapes))


class Explanation(Struct, kw_only=True):
    """The tables and findings of one trace."""

    file: str = ""
    rank: int | None = None
    world_size: int | None = None
    """How many ranks its job has."""

    events: int = 0
    dropped_events: int = 0
    repaired_events: int = 0
    async_events: int = 0
    """They belong to no thread, and are in no figure."""

    steps: int = 0
    partial_steps: int = 0
    """A first or last step that the profiler cut short. It is in no figure."""

    earlier_device_ms: float = 0.0
    """Device work that was launched before the trace began. It is in no figure."""

    unread_devices: list[str] = []
    """Those whose events profkit cannot read. They are in no figure."""

    step_ms: float | None = None
    """On the host. Without step marks this is None, and `phase_ms` covers the whole trace."""

    device_step_ms: float | None = None
    """How long the busiest device needs for what one step launches."""

    span_ms: float = 0.0
    tracing_slowdown: float | None = None
    """The traced step over the timed one. Known only for profkit's own traces."""

    phase_ms: dict[str, float] = {}
    phase_device_ms: dict[str, float] | None = None
    """Per step, how long the device was busy with each phase's launches."""

    basis: str = "host"
    """Whether kinds and modules are in `host` self time or in `device` time."""

    operators: list[Operator] = []
    shapes: list[Shape] = []
    kinds: list[Kind] = []
    modules: list[Module] = []
    unattributed_ms: dict[str, float] = {}
    """Forward and backward time that belongs to no module; under `other`, device work of no known phase."""

    lines: list[Line] = []
    """Per step, on the `basis`: backward's time by the line that caused it, or all device work by the line that did.

    Only for profkit's own traces of a torch script. Time that cannot be placed is left out.
    """

    waiting_lines: list[tuple[str, int]] = []
    """Of such a trace: the files and lines at which the host waited for the GPU."""

    device_ms_without_operator: float | None = None
    without_operator_ms: dict[str, float] = {}
    """The same by cause: a replayed `graph`, a launch `outside` any operator, or `no_launch` in the trace."""

    hidden_communication_ms: float = 0.0
    """Of the communication in `kinds`, the part that ran beside other work."""

    kernels: list[Kernel] = []
    kernel_kinds: dict[str, float] = {}
    gpu: Gpu | None = None
    devices: list[Gpu] = []
    memory: MemoryUse | None = None
    roofline: Roofline | None = None
    findings: list[Finding] = []

    @property
    def pace_ms(self) -> float | None:
        """The step that both host and device can keep up."""
        return self.step_ms and max(self.step_ms, self.device_step_ms or 0.0)

    @property
    def work_ms(self) -> float:
        """The total that shares are taken of: all device work, or without a GPU all operators' self time.

        Hidden communication is no part of it.
        """
        return sum(kind.ms for kind in self.kinds) - self.hidden_communication_ms or 1.0

    def exposed(self) -> "Explanation":
        """As the tables show it: with each row of communication reduced by the share that is hidden."""
        if not self.hidden_communication_ms:
            return self
        left = 1 - self.hidden_communication_ms / sum(each.ms for each in self.kinds if each.kind == COMMUNICATION)
        names = {each.name for each in self.operators if each.kind == COMMUNICATION}

        def reduced(row: Any, is_communication: bool, *fields: str) -> Any:
            if not is_communication:
                return row
            phases = {"phase_ms": {at: left * ms for at, ms in row.phase_ms.items()}} if type(row) is Operator else {}
            return replace(row, **{field: left * getattr(row, field) for field in fields}, **phases)

        operators, shapes = (
            sorted((reduced(x, x.name in names, "device_ms") for x in rows), key=lambda x: -x.device_ms)
            for rows in (self.operators, self.shapes)
        )
        return replace(
            self,
            hidden_communication_ms=0.0,
            operators=operators,
            shapes=shapes,
            kinds=[reduced(x, x.kind == COMMUNICATION, "ms") for x in self.kinds],
            modules=[reduced(x, x.name == COMMUNICATION_MODULE, "forward_ms", "backward_ms") for x in self.modules],
        )


class TraceEvidence(Struct, kw_only=True):
    """What the findings about a trace rest on, beyond its explanation."""

    explanation: Explanation
    losses: list[str]
    """What could not be read, in the reader's words."""

    first_damage: int | None
    """The byte at which the first damaged event starts."""

    syncs_per_step: float
    sync_share: float
    sync_operator: str
    """The operator in which the host waits longest for the GPU."""

    layout_share: float
    cast_share: float
    optimizer_share: float
    optimizers: list[str] = []
    """The classes of the torch optimizers that took a step."""

    fill_share: float = 0.0
    """Of the work, what fills new tensors in deterministic mode."""

    has_16_bit_floats: bool = False
    resumed_regions: int
    """Compiled regions that follow a graph break."""


class Change(Struct, frozen=True, omit_defaults=True):
    name: str
    before_ms: float
    after_ms: float
    kind: str | None = None
    phase: str | None = None
    """Of a kind of work, whose `name` is only for showing. Without a phase, it covers all."""

    @property
    def ms(self) -> float:
        return self.after_ms - self.before_ms


class TraceDifference(Struct, kw_only=True):
    """What changed between two traces, per step, with the largest change first."""

    before: str
    after: str
    step: Change
    phases: list[Change]
    kinds: list[Change]
    modules: list[Change]
    operators: list[Change]
    notes: list[str] = []


class Analysis(Struct, kw_only=True):
    """What `analyze` gives."""

    schema_version: int = SCHEMA_VERSION
    traces: list[Explanation]
    against: list[Explanation] = []
    differences: list[TraceDifference] = []
    findings: list[Finding] = []
    """Those that take several ranks to see."""

    def __repr__(self) -> str:
        return f"<Analysis of {', '.join(trace.file for trace in self.traces)}>"


class Lane(Struct):
    """A thread or stream within one step, for drawing."""

    name: str
    slices: list[tuple[float, float, int, str, str, str]]
    """Start and length in milliseconds, depth, name, kind, and the layer and shapes."""


class Timeline(Struct):
    step: str
    ms: float
    lanes: list[Lane]
    left_out: int
    """The shortest slices, beyond what a page can hold."""
