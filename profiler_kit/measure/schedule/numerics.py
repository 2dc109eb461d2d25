"""Have a config checked against the reference: a workload within one worker, and a script across several."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Numerics
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site

NOT_REPEATABLE = (
    "The script is not repeatable: two runs with the same seed differ in their first step, so it was not checked. "
    "Look for a seed taken from the clock, or a generator with none, such as numpy's default_rng()."
)
DRAWS_NUMBERS = "The model draws random numbers, and another precision, layout or compiler draws others."

log = logging.getLogger(__name__)


def needs_check(job: Job, group: Sequence[Job] = ()) -> bool:
    config = job.config
    if config.script:
        reference = config.reference()
        without_effect = job.measurement.facts.no_effect
        config = structs.replace(config, **{x: getattr(reference, x) for x in without_effect if hasattr(reference, x)})
    return not job.failed and (not config.is_reference or _reference_env(job, group) != config.env)


def _reference_env(job: Job, group: Sequence[Job]) -> dict[str, str]:
    """The baseline's `--env`, unless the model's code reads it and builds something else."""
    env = group[0].config.env if group else job.config.env
    twin = next((each for each in group if each.config == structs.replace(job.config, env=env)), job)
    built = {
        repr((x.measurement.parameters, x.measurement.input_shapes, x.measurement.config.framework))
        for x in (job, twin)
    }
    return twin.config.env if len(built) == 1 else job.config.env


class Checker:
    """Remembers a group's samples, since each costs a start of the script."""

    def __init__(self, group: Sequence[Job] = ()) -> None:
        self._group = group
        self._samples: dict[object, m.Sampled] = {}

    def check(self, job: Job, site: Site) -> None:
        log.debug("checking the numerics of %s", job.measurement.label)
        try:
            job.measurement.numerics = (self._of_script if job.config.script else self._of_workload)(job, site)
        except WorkerFailed as error:
            lead = "" if error.failure.status == "unsupported" else "It failed to run: "
            job.measurement.numerics = Numerics(ok=None, message=f"{lead}{error}")

    def _of_workload(self, job: Job, site: Site) -> Numerics:
        def check(config: Config) -> m.Checked:
            with dataclasses.replace(job, config=config).worker(site) as worker:
                return worker.ask(m.CheckNumerics(job.source, config), m.Checked)

        config = job.config
        while True:
            try:
                own = check(config)
                break
            except WorkerFailed as error:  # The fp32 reference may need more than the config does.
                if error.failure.status != "out_of_memory" or config.samples == 1:
                    raise
                config = structs.replace(config, batch_size=(config.samples + 1) // 2)
        found, env = own.numerics, _reference_env(job, self._group)
        if found.ok and env != config.env and (plain := check(structs.replace(config, env=env)).samples):
            # Within one process, the environment would change the reference too.
            found = _judge(job, site, plain[0], plain[1], own.samples[2])
            if (
                found.ok is False
                and _judge(job, site, *plain[:2], check(structs.replace(config, env=env)).samples[0]).ok is False
            ):
                return Numerics(ok=None, message="Two builds of the model differ, so --env was not checked.")
        if config.samples != job.config.samples:
            said = f"Checked on a batch of {config.samples}, since fp32 does not fit with more."
            found = structs.replace(found, message=f"{found.message} {said}".strip())
        return found

    def _of_script(self, job: Job, site: Site) -> Numerics:
        def sample(config: Config, rounded_to: int = 0, *, again: bool = False) -> m.Sampled:
            if (key := (repr(config), rounded_to, again)) not in self._samples:
                with dataclasses.replace(job, config=config).worker(site) as worker:
                    self._samples[key] = worker.ask(m.Sample(job.source, config, job.plan, rounded_to), m.Sampled)
            return self._samples[key]

        judge = partial(_judge, job, site)
        # Other workers augment the data differently, and the first gradients come before any update.
        config = structs.replace(job.config, workers=None, optimizer=None)
        as_written = structs.replace(config.reference(), env=_reference_env(job, self._group))
        reference, second = sample(as_written), sample(as_written, again=True)
        # They may differ by the rounding of their own arithmetic. A control would hold the script's randomness too.
        if judge(reference, reference, second).ok is False:
            return Numerics(ok=None, message=NOT_REPEATABLE)
        variant = sample(config)
        # The control can only widen the limits, so most variants need none.
        if (found := judge(reference, reference, variant)).ok is False:
            found = judge(reference, sample(as_written, variant.bits), variant)
        if found.ok is False and reference.draws_numbers:
            return structs.replace(found, ok=None, message=DRAWS_NUMBERS)
        return found


def _judge(job: Job, site: Site, *samples: m.Sampled) -> Numerics:
    with job.worker(site) as worker:
        return worker.ask(m.Judge(*samples), m.Checked).numerics
