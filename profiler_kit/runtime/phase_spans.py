"""Tell the parent when each timed step was in which phase, so that it can match its stack samples to them."""

import struct
from collections.abc import Iterable
from itertools import pairwise
from threading import get_ident

from profiler_kit.core.lines import PhaseSpans
from profiler_kit.core.measurement import PHASES, WHOLE_STEP
from profiler_kit.runtime.clock import Reading

_NAMES = [*PHASES, WHOLE_STEP]
_CODES = {name: code for code, name in enumerate(_NAMES)}


def spans_of(steps: Iterable[tuple[int, list[Reading]]], loop_lines: Iterable[tuple[str, int]]) -> PhaseSpans:
    """`steps` has each one's number and readings. Time that belongs to no step gets no span."""
    rows: list[int] = []
    for number, readings in steps:
        for (phase, start_ns, began), (_, end_ns, ended) in pairwise(readings):
            if phase in _CODES:
                # Until a GPU reached this phase, the host was waiting for earlier ones, as in `.item()`.
                if began and ended:
                    start_ns = max(start_ns, end_ns - int(began.elapsed_time(ended) * 1e6))
                rows += (start_ns, end_ns, _CODES[phase], number)
    return PhaseSpans(get_ident(), _NAMES, struct.pack(f"{len(rows)}q", *rows), list(loop_lines))
