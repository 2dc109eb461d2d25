"""Multiply a study's axes out into jobs, grouped with their baselines, and check them before any timing."""

import dataclasses
import itertools
from typing import Any

from msgspec import structs

from profiler_kit.core import allocators, messages as m, secrets, values
from profiler_kit.core.config import Config, spell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.measure.request import revision
from profiler_kit.measure.request.machines import Machines
from profiler_kit.measure.request.studies import is_all
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.subject import subject_of
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site


def packages_needed(studies: list[Study], *, here: bool) -> list[str]:
    return sorted({name for study in studies for name in subject_of(study).packages_needed(study, here)})


class Planner:
    def __init__(self, site: Site, *, needs_device: bool = True) -> None:
        self._site, self.machines = site, Machines(site, needs_device=needs_device)
        self._secret_values: dict[str, dict[str, int]] = {}

    def groups(self, study: Study) -> list[list[Job]]:
        """Each group is measured together, and starts with its baseline."""
        models = subject_of(study).models(study)
        others = {name: items for name, items in study.axes.items() if name != "model"}
        choices = [dict(zip(others, picked, strict=True)) for picked in itertools.product(*others.values())]
        groups = [[self._job(model, choice, study) for choice in choices] for model in models]
        if study.against:
            if study.baseline:
                raise ProfkitError("--against and --baseline both choose the baseline.", "Leave one out.")
            jobs = [job for group in groups for job in group]
            groups = [[revision.at_commit(job, study.against, self._site.scratch), job] for job in jobs]
        else:
            only_models_vary = len(choices) == 1 and not any(map(is_all, study.axes["model"]))
            if only_models_vary or "model" in study.baseline:
                groups = [[job for group in groups for job in group]]
            groups = [_baseline_first(group, study.baseline) for group in groups]
        if study.plan.fail_slower is not None and any(len(group) < 2 for group in groups):
            hint = "Add --against GIT_REF, or give an axis two values."
            raise ProfkitError("--fail-slower needs something to compare with.", hint)
        self.validate([job for group in groups for job in group])
        return groups

    def _job(self, model: object, choice: dict[str, Any], study: Study) -> Job:
        job = subject_of(study).job(model, choice, study, self.machines)
        job.measurement.config = self._told_apart(job.config, job.measurement.config)
        return job

    def _told_apart(self, config: Config, shown: Config) -> Config:
        given, changes = config.settings(), {}
        for name, hidden in shown.settings().items():
            if repr(hidden) != repr(given[name]):
                numbers = self._secret_values.setdefault(name, {})
                changes[name] = secrets.numbered(hidden, numbers.setdefault(repr(given[name]), len(numbers) + 1))
        return shown.with_settings(changes)

    def validate(self, jobs: list[Job]) -> None:
        by_source: dict[tuple[object, ...], list[Job]] = {}
        for job in jobs:
            key = (
                job.config.model,
                job.config.framework,
                job.config.revision,
                job.source.pickled,
                job.source.trained_in,
            )
            by_source.setdefault(key, []).append(job)
        for same in by_source.values():
            try:
                # An allocator that this machine lacks must not fail the other configs.
                first = dataclasses.replace(
                    same[0], config=structs.replace(same[0].config, allocator=allocators.DEFAULT)
                )
                with first.worker(self._site) as worker:
                    valid = worker.ask(m.Validate(same[0].source, [job.config for job in same], same[0].plan), m.Valid)
            except WorkerFailed as error:
                if ref := same[0].config.revision:
                    error.failure.message = f"At {ref}: {error.failure.message}"
                    if error.failure.missing_file:
                        error.failure.hint = "That commit does not have it, and untracked code is not carried over."
                error.raise_if_bad_usage()
                for job in same:
                    job.fail(error.failure)
                continue
            for job in same:
                # Another commit is measured from an export, which git knows nothing of.
                known = job.measurement.code
                job.measurement.code = structs.replace(known, sha256=valid.code.sha256) if known else valid.code


def _baseline_first(group: list[Job], wanted: dict[str, Any]) -> list[Job]:
    candidates = group
    for key, value in wanted.items():
        known = list(dict.fromkeys(name for job in group for name in job.config.settings()))
        short = [name for name in known if "." in name and values.fold(name.split(".", 1)[1]) == values.fold(key)]
        name = values.match(key, known) or (short[0] if short else values.pick(key, known, "--baseline setting"))

        def spelled(job: Job, name: str = name) -> str:
            return (
                "max" if name == "batch_size" and job.find_max_batch else spell(name, job.config.settings().get(name))
            )

        exact = values.match(spell(name, value), map(spelled, candidates))
        if exact is None:
            have = ", ".join(
                dict.fromkeys(spell(name, job.measurement.config.settings().get(name)) for job in candidates)
            )
            shown = secrets.Secrets().hide_value(key, value)
            raise ProfkitError(f"--baseline {key}={shown} matches no config.", f"This run has {name} = {have}.")
        candidates = [job for job in candidates if spelled(job) == exact]
    return [candidates[0], *(job for job in group if job is not candidates[0])]
