"""Find the changed lines that the gate's trials never ran, in one more trial that is not timed."""

import dataclasses
import json
import time
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis import coverage
from profiler_kit.core import messages as m
from profiler_kit.core.coverage import LineRange, LinesNotRun
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Observation
from profiler_kit.core.paths import SHARED_FOLDER
from profiler_kit.measure.request.changed_lines import Statement, changed_statements
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site

AS_PYTHON = {"TORCH_COMPILE_DISABLE": "1", "TORCHDYNAMO_DISABLE": "1", "PYTORCH_JIT": "0"}
"""A compiled function runs none of its lines."""

TURNS = 20
SLOWER = 3
"""The trial ends early if it takes this many times as long as the timed one."""


def add_lines_not_run(baseline: Job, job: Job, site: Site) -> None:
    code, root = baseline.measurement.code, job.source.own_tree
    if not (code and code.git_commit and root) or job.measurement.config.framework == "tensorflow":
        return  # TensorFlow runs a rewritten copy of each function.
    try:
        changed = changed_statements(Path(root), code.git_commit)
        job.measurement.lines_not_run = _follow(job, changed, site) if changed else None
    except (WorkerFailed, ProfkitError, OSError) as error:
        job.measurement.observations.append(Observation("not_inspected", "changed_lines", str(error)))


def _follow(job: Job, changed: dict[Path, list[Statement]], site: Site) -> LinesNotRun:
    wanted = site.scratch / SHARED_FOLDER / f"lines-{job.index}.json"
    lines = {str(file): [n for first, last in own for n in range(first, last + 1)] for file, own in changed.items()}
    wanted.write_text(json.dumps(lines))
    (log := Path(f"{wanted}.ran")).touch()

    def not_run() -> dict[Path, list[Statement]]:
        ran = set(log.read_text().splitlines())
        return {
            file: [(a, b) for a, b in own if not any(f"{index} {line}" in ran for line in range(a, b + 1))]
            for index, (file, own) in enumerate(changed.items())
        }

    longest = max(job.measurement.trials, key=lambda trial: coverage.last_step(trial, later=True))
    last_step, timed_s = coverage.last_step(longest, later=True), sum(x.wall_s for x in longest.blocks + longest.later)
    env = job.config.env | AS_PYTHON | {"PROFKIT_LINES": str(wanted)}
    followed = dataclasses.replace(job, config=structs.replace(job.config, env=env))
    with followed.worker(site) as worker:
        step = 1 + worker.ask(followed.start(), m.Started).warm_up.steps
        deadline = time.monotonic() + max(1.0, SLOWER * timed_s)
        try:
            while step < last_step and any(not_run().values()) and time.monotonic() < deadline:
                step += worker.ask(m.Time(min(last_step - step, 1 + last_step // TURNS)), m.Timed).block.steps
        except WorkerFailed as error:
            if error.failure.ended_after is None:
                raise
    left = not_run()
    # First the files of which something ran. The others, such as tests, may be no part of the training.
    files = sorted(changed, key=lambda file: left[file] == changed[file])
    root = Path(str(job.source.own_tree))
    return LinesNotRun(step, [each for file in files for each in _ranges(file, root, left[file])])


def _ranges(file: Path, root: Path, left: list[Statement]) -> list[LineRange]:
    """Statements with no other code between them make one range."""
    name, texts = str(file.relative_to(root) if file.is_relative_to(root) else file), file.read_bytes().splitlines()
    ranges: list[LineRange] = []
    for first, last in left:
        between = texts[ranges[-1].last_line : first - 1] if ranges else []
        if ranges and all(text.strip()[:1] in (b"", b"#") for text in between):
            first = ranges.pop().line
        ranges.append(LineRange(name, first, last))
    return ranges
