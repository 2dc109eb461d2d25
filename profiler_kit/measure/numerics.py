"""Have a config checked against the reference: a workload within one worker, and a script across several."""

import logging

from msgspec import structs

from profiler_kit.core import messages as m
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import NO_EFFECT, Numerics
from profiler_kit.measure.jobs import Job
from profiler_kit.measure.processes import WorkerFailed
from profiler_kit.measure.sites import Site

NOT_REPEATABLE = (
    "The script is not repeatable: two runs with the same seed differ in their first step, so it was not checked. "
    "Look for a seed taken from the clock, or a generator with none, such as numpy's default_rng()."
)
DRAWS_NUMBERS = "The model draws random numbers, and another precision, layout or compiler draws others."
FULL_PRECISION_BITS = 16

log = logging.getLogger(__name__)


def needs_check(job: Job) -> bool:
    config = job.config
    if config.script:
        reference = config.reference()
        without_effect = job.measurement.applied.get(NO_EFFECT, [])
        config = structs.replace(config, **{x: getattr(reference, x) for x in without_effect if hasattr(reference, x)})
    return not job.failed and not config.is_reference


class Checker:
    """Remembers a group's samples, since each costs a start of the script."""

    def __init__(self) -> None:
        self._samples: dict[object, m.Sampled] = {}

    def check(self, job: Job, site: Site) -> None:
        log.debug("checking the numerics of %s", job.measurement.label)
        try:
            if job.config.script:
                job.measurement.numerics = self._of_script(job, site)
                return
            with job.worker(site) as worker:
                job.measurement.numerics = worker.ask(m.CheckNumerics(job.source, job.config), m.Checked).numerics
        except WorkerFailed as error:
            lead = "" if error.failure.status == "unsupported" else "It failed to run: "
            job.measurement.numerics = Numerics(ok=None, message=job.scrub(f"{lead}{error}"))

    def _of_script(self, job: Job, site: Site) -> Numerics:
        def sample(config: Config, rounded_to: int = 0, *, again: bool = False) -> m.Sampled:
            if (key := (repr(config), rounded_to, again)) not in self._samples:
                with job.worker(site) as worker:
                    self._samples[key] = worker.ask(m.Sample(job.source, config, job.plan, rounded_to), m.Sampled)
            return self._samples[key]

        def judge(*samples: m.Sampled) -> Numerics:
            with job.worker(site) as worker:
                return worker.ask(m.Judge(*samples), m.Checked).numerics

        # Other workers augment the data differently, and the first gradients come before any update.
        config = structs.replace(job.config, workers=None, optimizer=None)
        reference, second = sample(config.reference()), sample(config.reference(), again=True)
        if judge(reference, reference, structs.replace(second, bits=FULL_PRECISION_BITS)).ok is False:
            return Numerics(ok=None, message=NOT_REPEATABLE)
        variant = sample(config)
        # The control can only widen the limits, so most variants need none.
        if (found := judge(reference, reference, variant)).ok is False:
            found = judge(reference, sample(config.reference(), variant.bits), variant)
        if found.ok is False and reference.draws_numbers:
            return structs.replace(found, ok=None, message=DRAWS_NUMBERS)
        return found
