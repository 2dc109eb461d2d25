"""Check that a config trains what the baseline does: have workers sample both trainings, and judge the samples."""

import dataclasses
import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis import numerics, same_data
from profiler_kit.core import allocators, messages as m
from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Compared, Numerics
from profiler_kit.core.training_sample import Sampling, TrainingSample
from profiler_kit.measure.schedule import held
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.traits import traits_of
from profiler_kit.measure.workers.processes import WorkerFailed
from profiler_kit.measure.workers.sites import Site

NOT_REPEATABLE = (
    "Two runs of the baseline with the same seed load other data. Look for a seed taken from the clock, "
    "or data that depends on the model's results."
)
DRAWS_NUMBERS = "The model draws random numbers, and another precision, layout, kernel or compiler may draw others."

CONFIG_FAILED = "The baseline runs here, and this config does not: "

LOADING = ("workers", "persistent_workers", "prefetch_factor", "opencv_threads", "pin_memory")
LARGEST_FILE_READ = 1 << 20

Take = Callable[[Config, Sampling], TrainingSample]

log = logging.getLogger(__name__)


def reference_of(config: Config) -> Config:
    """The config without its settings that are meant to leave the training as it is."""
    unfused = None if config.optimizer == "fused" else config.optimizer and config.optimizer.removesuffix("-fused")
    plain = structs.replace(config.reference(), workers=None, persistent_workers=None)
    return structs.replace(plain, accumulate=config.accumulate, optimizer=unfused)


def needs_check(job: Job, group: Sequence[Job] = ()) -> bool:
    reference = reference_of(job.config)
    overridden = job.measurement.facts.no_effect if traits_of(job.config).may_override_settings else []
    without_effect = [name for name in overridden if hasattr(reference, name)]
    config = structs.replace(job.config, **{name: getattr(reference, name) for name in without_effect})
    is_plain = structs.replace(config, accumulate=1).is_reference
    is_plain &= (config.workers, config.persistent_workers, config.optimizer) == (None, None, reference.optimizer)
    return not job.failed and (not is_plain or _reference_env(job, group) != config.env)


def _reference_env(job: Job, group: Sequence[Job]) -> dict[str, str]:
    """The baseline's `--env`, unless the model's code reads it and builds something else."""
    if not group:
        return job.config.env
    same_but_env = structs.replace(job.config, env=group[0].config.env)
    twin = next((each for each in group if each.config == same_but_env), None)
    built = {
        repr((x.measurement.parameters, x.measurement.input_shapes, x.measurement.config.framework))
        for x in (job, twin or job)
    }
    return same_but_env.env if len(built) == 1 else job.config.env


def compare(take: Take, reference: Config, config: Config) -> Numerics:
    """`take` gives a config's sample. The control can only widen the limits, so most configs need none."""
    plain = Sampling(trains_norms=config.memory_format == "mkldnn")
    ours = take(reference, plain)
    if all(loader.workers == config.workers for loader in ours.loaders):
        config = structs.replace(config, workers=reference.workers)
    streams = None
    if config.workers != reference.workers and any(loader.is_stream for loader in ours.loaders):
        # Workers deliver a stream in another order, after which no update is the baseline's. So the data is compared
        # by itself, and the other settings are compared on the baseline's order.
        whole = structs.replace(plain, reads_streams=True)
        loading = {name: getattr(config, name) for name in LOADING}
        streams = take(reference, whole), take(structs.replace(reference, **loading), whole)
        found = same_data.judge(streams[0].loaders, streams[1].loaders)
        config = structs.replace(config, **dict.fromkeys(LOADING))
        if found.ok and streams[1].raised != streams[0].raised:
            found = Numerics(ok=None, message=f"With these workers, it raised {streams[1].raised}.")
        if not found.ok or config == reference:
            return structs.replace(found, compared=_data_compared(*streams))

    theirs = take(config, plain)
    data, found = same_data.judge(ours.loaders, theirs.loaders), numerics.judge(ours, ours, theirs)
    changes_loading = any(getattr(config, name) != getattr(reference, name) for name in (*LOADING, "env"))
    if not found.ok or (changes_loading and not data.ok):
        rounding = structs.replace(plain, rounded_to=theirs.bits, rounds_weights=config.precision.endswith("-true"))
        control = take(reference, rounding)
        found = numerics.judge(ours, control, theirs)
        if changes_loading and not data.ok:
            is_repeatable = same_data.judge(ours.loaders, control.loaders).ok
            found = data if is_repeatable else Numerics(ok=None, message=NOT_REPEATABLE)
        elif found.ok is False and ours.draws_numbers and _draws_otherwise(reference, config):
            found = structs.replace(found, ok=None, message=f"{found.message} {DRAWS_NUMBERS}")
    if found.ok and theirs.doubts:
        found = structs.replace(found, ok=None, message=f"The steps that were compared agree. {theirs.doubts[0]}")
    # Other settings reach the data only through the model's results, and the updates show what that does.
    compared = _data_compared(*streams or (ours, theirs)) if data.ok or changes_loading else Compared(ranks=ours.ranks)
    judged = found.compared or Compared()
    compared.first_step, compared.updates, compared.state = judged.first_step, judged.updates, judged.state
    return structs.replace(found, compared=compared)


def _draws_otherwise(reference: Config, config: Config) -> bool:
    return any(getattr(config, x) != getattr(reference, x) for x in ("dtype", "memory_format", "compile", "attention"))


def _data_compared(reference: TrainingSample, variant: TrainingSample) -> Compared:
    compared = Compared(ranks=reference.ranks)
    for ours, theirs in zip(reference.loaders, variant.loaders, strict=False):
        epochs = [pair for pair in zip(ours.epochs, theirs.epochs, strict=False) if all(x.batches for x in pair)]
        for pair in epochs:
            compared.samples += min(sum(len(batch.samples) for batch in epoch.batches) for epoch in pair)
            compared.cut_short |= not all(epoch.ended for epoch in pair)
        compared.loaders += bool(epochs)
        compared.epochs = max(compared.epochs, len(epochs))
        compared.not_reached += [] if epochs else [ours.dataset]
    return compared


def digest_of(job: Job, files: list[str]) -> str:
    """Of all that a script's check depends on. A package that is installed anew changes its first file's time."""
    config = structs.replace(job.config.without_secrets(), allocator=allocators.DEFAULT, threads=None)
    parts: list[object] = [config, job.source.cwd, job.plan.step_fn, job.plan.python]
    named = [word.rpartition("=")[2] for word in (job.source.target, *job.source.arguments)]
    for path in map(Path, [*files, *named]):
        with suppress(OSError, ValueError):
            if path.is_file():
                status = path.stat()
                is_read = status.st_size <= LARGEST_FILE_READ and f"-packages{os.sep}" not in str(path)
                parts.append(path.read_bytes() if is_read else (status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


class ConfigFailed(WorkerFailed):
    """The baseline gave its sample, and the config to be checked did not."""


class Checker:
    """Remembers the samples of a group's references, since each costs a start of the script."""

    def __init__(self, group: Sequence[Job] = ()) -> None:
        self.group = group
        self.next_trials: Callable[[], held.Wanted] = list
        """Those that follow a check, and may start together with its own."""

        self._samples: dict[object, TrainingSample] = {}

    def check(self, job: Job, site: Site) -> None:
        log.debug("checking the numerics of %s", job.measurement.label or os.path.basename(job.config.model))
        config = job.config
        while True:
            try:
                found = self._compare(job, config, site)
                break
            except WorkerFailed as error:
                if error.failure.status != "out_of_memory" or (config.batch_size or 1) == 1:
                    lead = "" if error.failure.status == "unsupported" else "The baseline failed to run: "
                    lead = CONFIG_FAILED if isinstance(error, ConfigFailed) else lead
                    job.measurement.numerics = Numerics(ok=None, message=f"{lead}{error}")
                    return
                # The fp32 reference may need more than the config does.
                config = structs.replace(config, batch_size=(config.samples + 1) // 2)
        if config != job.config:
            said = f"Checked on a batch of {config.samples}, since fp32 does not fit with more."
            found = structs.replace(found, message=f"{found.message} {said}".strip())
        job.measurement.numerics = found

    def _compare(self, job: Job, config: Config, site: Site) -> Numerics:
        reference = structs.replace(reference_of(config), env=_reference_env(job, self.group))
        if traits_of(config).has_strict_reference:
            reference = structs.replace(reference, precision="fp32-strict")
            if config.precision == "fp32" and config.device == "cpu":  # There the two are one.
                config = structs.replace(config, precision="fp32-strict")

        files: set[str] = set()

        def key(wanted: Config, sampling: Sampling) -> object:
            return repr(structs.replace(wanted, allocator=allocators.DEFAULT, threads=None)), sampling

        def trial(wanted: Config, sampling: Sampling) -> tuple[Job, held.Request]:
            source = structs.replace(job.source, edits=None) if wanted == reference else job.source
            return dataclasses.replace(job, config=wanted), m.Sample(source, wanted, job.plan, sampling)

        def take(wanted: Config, sampling: Sampling) -> TrainingSample:
            if not (sample := self._samples.get(key(wanted, sampling))):
                own, request = trial(wanted, sampling)
                try:
                    with ExitStack() as workers:
                        sample = held.ask_first(own, site, workers, request, m.Sampled)[1].sample
                except WorkerFailed as error:
                    raise (error if wanted == reference else ConfigFailed(error.failure)) from None
            files.update(sample.files)
            if wanted == reference:
                self._samples[key(wanted, sampling)] = sample
            return sample

        first = [trial(each, Sampling()) for each in (reference, config) if key(each, Sampling()) not in self._samples]
        held.start_together(site, first, self.next_trials())
        found = compare(take, reference, config)
        if not (found.ok and files):
            return found
        return structs.replace(found, files=sorted(files), digest=digest_of(job, sorted(files)))
