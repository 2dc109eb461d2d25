"""What is measured: a workload, whose model and loop profkit holds, or the user's script.

This has the functions in which they differ, and `traits.py` the plain values. Nothing else in `measure/` asks which.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config
from profiler_kit.core.result import Result, Run, Script
from profiler_kit.measure.request import scripts, workloads
from profiler_kit.measure.request.machines import Machines
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.schedule.inspection import INSPECTIONS
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.script_turns import ScriptTurns
from profiler_kit.measure.schedule.workload_turns import WorkloadTurns


class Subject(NamedTuple):
    packages_needed: Callable[[Study, bool], list[str]]
    models: Callable[[Study], list[Any]]
    job: Callable[[Any, dict[str, Any], Study, Machines], Job]
    """Of one of those models, with a value of each axis."""

    stored_job: Callable[[Run, Result, Machines], Job]
    source_like: Callable[[Job, Config], Source]
    """Of another config of a job's model."""

    file_of: Callable[[Job], str | None]
    """The start of a job's target that names a file of the user's, unless it names a module."""

    turns: type[WorkloadTurns | ScriptTurns]
    inspections: frozenset[str]
    stored_script: Callable[[list[Job]], Script | None]


WORKLOAD = Subject(
    workloads.packages_needed,
    workloads.models,
    workloads.job,
    workloads.stored_job,
    lambda job, config: job.source,
    workloads.file_of,
    WorkloadTurns,
    INSPECTIONS,
    lambda jobs: None,
)
SCRIPT = Subject(
    lambda study, here: [],
    scripts.models,
    scripts.job,
    scripts.stored_job,
    scripts.source_like,
    scripts.file_of,
    ScriptTurns,
    frozenset({"power", "trace"}),  # It has shown the rest during its warm-up.
    scripts.stored_script,
)


def subject_of(measured: Study | Config) -> Subject:
    return SCRIPT if measured.script else WORKLOAD
