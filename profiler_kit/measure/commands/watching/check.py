"""Check the settings of a watched script in trials, before it trains with them."""

import itertools
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import structs

from profiler_kit.analysis.numerics import likely_cause
from profiler_kit.core import messages as m
from profiler_kit.core.config import Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.measurement import Measurement, Numerics
from profiler_kit.measure.commands import runner
from profiler_kit.measure.commands.watching import under_torchrun
from profiler_kit.measure.request import scripts
from profiler_kit.measure.request.study import ScriptCall
from profiler_kit.measure.schedule import numerics
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.reports.numerics import what_agrees
from profiler_kit.storage import store

MOST_RUNS_READ = 50

log = logging.getLogger(__name__)


def check_settings(call: ScriptCall, settings: Mapping[str, Any], plan: Plan, runs_dir: Path) -> Numerics | None:
    """Raises ProfkitError if they train something else. Nothing else that goes wrong here may stop the training."""
    given = dict(settings)
    config = scripts.config_of(call, given, script=call.kind, inference=given.pop("inference", False))
    measurement = Measurement(config=config, plan=structs.replace(plan, steps=None))
    try:
        job = Job(config, scripts.source_of(call, config, torchrun=False), measurement, call=call)
        if not numerics.needs_check(job):
            return None
        found = _passed_before(job, runs_dir) or _check(job)
    except Exception as error:
        found = Numerics(ok=None, message=str(error) or type(error).__name__)
    if found.ok is False:
        hint = "Leave the setting out, or give --no-numerics to train with it all the same."
        said = found.message if found.data_differs else f"{found.message} {likely_cause(config)}"
        raise ProfkitError(f"These settings train something else than the script as written. {said}", hint)
    if found.ok is None:
        log.warning("The settings could not be checked, and the script trains with them. %s", found.message)
    else:
        log.info("With these settings it %s.", what_agrees(found, is_script=True))
    return found


def _passed_before(job: Job, runs_dir: Path) -> Numerics | None:
    for path in itertools.islice(sorted(store.files(runs_dir), reverse=True), MOST_RUNS_READ):
        with suppress(ProfkitError, OSError):
            run = store.read(path)
            for found in (each.numerics for each in run.results):
                if found and found.ok and found.digest and found.digest == numerics.digest_of(job, found.files):
                    log.info("Run %s has checked the same code, arguments, versions and settings.", run.id)
                    return found
    return None


def _check(job: Job) -> Numerics:
    if under_torchrun.place()[1] > 1:
        return Numerics(ok=None, message="No trial can start within a rank. Start it as `profkit watch torchrun ...`.")
    log.info("Checking the settings in short trials first. --no-numerics skips this.")
    with runner.launchers_for([]) as here:
        with job.worker(here) as worker:
            worker.ask(m.Validate(job.source, [job.config], job.plan), m.Valid)
        numerics.Checker().check(job, here)
    assert job.measurement.numerics
    return job.measurement.numerics
