"""Try a script's patched copy, and write the patch once that copy has passed."""

import dataclasses
import os
from functools import partial

from msgspec import structs

from profiler_kit.core import allocators, messages as m
from profiler_kit.core.edits import CannotEdit, Edits, Patched, caveats, changed_lines, diff
from profiler_kit.core.secrets import hide_text
from profiler_kit.measure.schedule import numerics
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.schedule.progress import Measuring
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site
from profiler_kit.storage import store


def try_out(
    group: list[Job], job: Job, started: m.Started | None, checker: numerics.Checker, on: Measuring
) -> m.Started | None:
    """Make the job's later trials run its patched copy, and check that this trains what the original does.

    `started` is what an unpatched trial of it said, and is given back unless there is nothing to patch.
    """
    run = on.progress.run
    if not traits_of(job.config).takes_patches or run.cluster or any(each.config.revision for each in group):
        return None
    on.open_log(job)
    started = started or on.sites.use(partial(_first_steps, job, "the script"))
    if not ((edits := started.edits) and (edits.edits or edits.arguments)):
        return None
    job.source = structs.replace(job.source, edits=edits)
    for each in group if edits.edits else ():  # The copy is shown through the supervisor, which must slow all alike.
        each.supervises_reads = True
    if job.plan.numerics and not run.patched and numerics.needs_check(job, group):
        on.progress.show_stage(None, "checking the patched copy")
        checked = dataclasses.replace(job, measurement=structs.replace(job.measurement))
        on.sites.use(partial(checker.check, checked))
        if not ((found := checked.measurement.numerics) and found.ok):
            said = "trains something else" if found and found.ok is False else "could not be checked"
            raise CannotEdit(f"the patched copy {said}. {found.message if found else ''}")
        # `watch` applies settings from outside, so it may rely only on the earlier check.
        earlier = job.measurement.numerics or structs.replace(found, files=[], digest=None)
        job.measurement.numerics = structs.replace(found, files=earlier.files, digest=earlier.digest)
    run.patched = Patched(
        result=job.index,
        settings=edits.settings,
        left_out=list(edits.left_out),
        has_edits=bool(edits.edits),
        arguments=edits.arguments,
        environment=allocators.variables(job.config.allocator, {}),
        folder=_folder(edits),
        caveats=caveats(edits),
    )
    return started


def _first_steps(job: Job, name: str, site: Site) -> m.Started:
    try:
        with job.worker(site) as worker:
            return worker.ask(job.start(), m.Started)
    except WorkerFailed as error:
        raise CannotEdit(f"{name} failed. {error}") from None


def _folder(edits: Edits) -> str | None:
    """git and `patch` refuse a path that leaves the folder in which they run."""
    here = os.path.realpath(os.getcwd())
    if all(os.path.commonpath([here, file]) == here for file in edits.digests):
        return None
    return os.path.commonpath([os.path.dirname(file) for file in edits.digests])


def require_sound(job: Job, started: m.Started | None = None) -> None:
    """Raise CannotEdit if the patched copy has failed, or has run without one of its settings."""
    if job.failed:
        raise CannotEdit(f"the patched copy failed. {job.measurement.message}")
    held = job.source.edits.settings if job.source.edits else []
    for each in started.observations if started else job.measurement.observations:
        if each.kind == "setting_had_no_effect" and each.subject in held:
            raise CannotEdit(f"the patched copy runs without --{each.subject.replace('_', '-')}")


def give_up(error: CannotEdit, on: Measuring) -> None:
    on.progress.run.patched = None
    on.progress.note(
        f"There is no patch, because {str(error).rstrip('. ')}. The figures are of the settings as profkit applies "
        "them from outside, so do not make the edits above without a check of your own."
    )


def publish(edits: Edits, on: Measuring) -> None:
    run = on.progress.run
    if not (run.patched and edits.edits):
        return
    path = store.folder_of(run) / store.PATCH_FILE
    try:
        # A diff must quote its surroundings as they are. With fewer lines of them, it may miss a secret.
        diffs = [diff(edits, run.patched.folder or os.path.realpath(os.getcwd()), lines) for lines in (3, 2, 1)]
        texts = (each for each in diffs if hide_text(text := each.decode(errors="replace")) == text)
        store.write_atomically(path, patch := next(texts, diffs[-1]))
        run.patch = str(path)
        run.patched.diff = hide_text(patch.decode(errors="replace")).replace("\r\n", "\n").split("\n")[:-1]
        run.patched.changed_lines = hide_text("\n".join(changed_lines(edits))).split("\n")
    except CannotEdit as error:
        give_up(error, on)
    except OSError as error:
        give_up(CannotEdit(f"{path} cannot be written: {error.strerror}"), on)


def offer_best(groups: list[list[Job]], on: Measuring) -> None:
    """For `run`: the patched copy of the first best config is checked, and must show its settings. It is not timed."""
    run = on.progress.run
    best = {each.best for each in run.best if each.best != each.baseline}
    for group, job in [(each, x) for each in groups for x in each if x.index in best]:
        trial = dataclasses.replace(job, measurement=structs.replace(job.measurement))
        try:
            if not run.patched and (started := try_out(group, trial, job.started, numerics.Checker(group), on)):
                require_sound(trial, on.sites.use(partial(_first_steps, trial, "the patched copy")))
                publish(started.edits or Edits(), on)
        except CannotEdit as error:
            give_up(error, on)
