"""The digest by which MLflow knows whether it has a run as it now stands, or as it was before it was resumed."""

import hashlib
from typing import Any

import msgspec

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Memory, Numerics, Totals, Trial, WarmUp
from profiler_kit.core.result import Run
from profiler_kit.core.search import Tried

# These never change. A field that a later release adds would give every stored run a new digest, and `sync` would
# upload them all again. A block needs no list, as it stores only the fields that are not at their defaults.
_FIELDS: dict[type, str] = {
    Trial: "round sitting took_turns start_s build_s warm_up memory blocks totals node",
    WarmUp: "first_step_ms steps step_ms settled skipped_updates compilations",
    Memory: "rss_bytes allocated_bytes reserved_bytes",
    Totals: "steps phase_ms samples skipped compiled evaluation_ms",
    Tried: "config outcome speedup changes message numerics blamed rounds starting_s timed_s waiting compile_s recipe",
    Numerics: "ok message errors limits",
    Config: "model framework device batch_size precision memory_format compile inference optimizer threads ranks "
    "input_shape loss_scaling seed args set env revision flush_denormal allocator workers script checkpointing "
    "accumulate sharding",
}


def digest_of(run: Run) -> str:
    timings = [[result.status, result.trials, result.analysis is None] for result in run.results]
    encoded = msgspec.json.encode(_with_fixed_fields([timings, run.search] if run.search else timings))
    return hashlib.sha256(encoded).hexdigest()[:16]


def _with_fixed_fields(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_with_fixed_fields, value))
    if names := _FIELDS.get(type(value)):
        return {name: _with_fixed_fields(getattr(value, name)) for name in names.split()}
    return value
