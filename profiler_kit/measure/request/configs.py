"""Multiply a study's axes out into jobs, grouped with their baselines, and check them before any timing."""

import dataclasses
import itertools
import logging
import os
import sys
from collections.abc import Callable
from contextlib import closing
from typing import Any

from msgspec import structs

from profiler_kit.core import allocators, catalog, messages as m, nvml, secrets, values
from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import UNKNOWN, Config, Plan, spell
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.measurement import Measurement
from profiler_kit.measure.request import revision, scripts
from profiler_kit.measure.request.options import ScriptCall, Study
from profiler_kit.measure.request.studies import is_all
from profiler_kit.measure.schedule.jobs import Job
from profiler_kit.measure.workers import host, interpreters
from profiler_kit.measure.workers.processes import DEFAULT_TIMEOUT_S, WorkerFailed
from profiler_kit.measure.workers.sites import Site

log = logging.getLogger(__name__)


def packages_needed(studies: list[Study], *, here: bool) -> list[str]:
    """The optional packages that the models need. Also fails at once on a missing file."""
    needed = []
    for plan, model in ((study.plan, model) for study in studies if not study.script for model in study.axes["model"]):
        if not isinstance(model, str) or not (":" in model or model.endswith(".py")):
            continue
        model = catalog.canonical(model, DEFAULT_FRAMEWORK, [])
        catalog.source_of(model)
        if package := catalog.needs_package(model):
            if here:
                interpreters.require(DEFAULT_FRAMEWORK, plan.python.get(DEFAULT_FRAMEWORK), (package,))
            needed.append(package)
    return sorted(set(needed))


class Planner:
    def __init__(self, site: Site, *, needs_device: bool = True) -> None:
        self._site, self._needs_device = site, needs_device
        self._host = site.call(host.environment)
        self._machines: dict[tuple[object, ...], m.Machine] = {}
        self._looked_for_cards: set[str] = set()
        self._secret_values: dict[str, dict[str, int]] = {}

    @property
    def environment(self) -> dict[str, Any]:
        found = self._host
        for described in self._machines.values():
            found = described.environment | found
        return found

    def groups(self, study: Study) -> list[list[Job]]:
        """Each group is measured together, and starts with its baseline."""
        if study.script:
            scripts.check_exists(study.script, "run")
        frameworks = [name for name in study.axes.get("framework", []) if name != AS_IS] or [DEFAULT_FRAMEWORK]
        first, *more = (catalog.BUILT_IN[name] for name in frameworks)
        everything = [name for name in first if all(values.match(name, models) for models in more)]
        models = [
            name
            for given in study.axes["model"]
            for name in (everything if is_all(given) and not study.script else [given])
        ]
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

    def _job(self, model: str | Callable[..., Any], choice: dict[str, Any], study: Study) -> Job:
        if study.script:
            return self._script_job(study.script, choice, study)
        choice = {name: value for name, value in choice.items() if name not in AXES or value != AS_IS}

        def keyed(kind: str) -> dict[str, Any]:
            return {name.split(".", 1)[1]: value for name, value in choice.items() if name.startswith(f"{kind}.")}

        env = keyed("env")
        framework = choice.get("framework") or self._framework_of(model, env, study.plan)
        found = self.machine(framework, env, study.plan)
        device = (not self._needs_device and choice.get("device")) or _device(choice.get("device"), found)
        if device == "cpu" and "device" not in choice:
            self._warn_of_an_unusable_card(framework, found, env)
        if isinstance(model, str):
            name = catalog.canonical(model, framework, found.classifiers)
            source = catalog.source_of(name, framework)
        else:
            name, source = getattr(model, "__name__", type(model).__name__), _pickled(model)

        size = choice.get("batch_size")
        if size == "max" and device == "cpu" and not study.plan.memory_limit_bytes:
            raise ProfkitError(
                "--batch-size max needs an accelerator: on a CPU the search would exhaust the machine's memory.",
                "Give a number, or add a limit such as --memory-limit 4GB.",
            )
        usual_batch = catalog.default_batch(name, framework, accelerator=device != "cpu" or size == "reference")
        defaults: dict[str, Any] = {
            "memory_format": FRAMEWORKS[framework].memory_format,
            "compile": FRAMEWORKS[framework].compile,
        }
        chosen = {name: value for name, value in choice.items() if name in AXES}
        config = structs.replace(
            Config(model=name, **defaults | chosen),
            framework=framework,
            device=device,
            batch_size=size if isinstance(size, int) else usual_batch,
            threads=choice.get("threads")
            or host.default_threads(env, choice.get("ranks", 1), self._site.reserved_cores),
            args=keyed("arg"),
            set=keyed("set"),
            env=env,
            **study.fixed,
        )
        measurement = Measurement(
            config=self._told_apart(config, config.without_secrets()),
            study=study.name,
            plan=study.plan,
            device_name=found.devices.get(device_id(device)) or self._host["cpu"],
        )
        return Job(
            config, source, measurement, device_memory_bytes=memory_of(device, found), find_max_batch=size == "max"
        )

    def _warn_of_an_unusable_card(self, framework: str, found: m.Machine, env: dict[str, str]) -> None:
        if framework in self._looked_for_cards or "CUDA_VISIBLE_DEVICES" in os.environ | env:
            return
        self._looked_for_cards.add(framework)
        if card := next(iter(self._site.call(nvml.card_states).values()), None):
            said = "This machine has a GPU (%s) that %s cannot use, so it measures on the CPU. %s."
            log.warning(said, card.name, framework, found.advice["cuda"])

    def _script_job(self, call: ScriptCall, choice: dict[str, Any], study: Study) -> Job:
        config = scripts.config_of(call, choice, script="module" if call.module else "file", **study.fixed)
        shown = self._told_apart(config, scripts.without_secrets(call, config))
        measurement = Measurement(config=shown, study=study.name, plan=study.plan)
        return Job(config, scripts.source_of(call, config, torchrun="ranks" in study.axes), measurement)

    def _told_apart(self, config: Config, shown: Config) -> Config:
        given, changes = config.settings(), {}
        for name, hidden in shown.settings().items():
            if repr(hidden) != repr(given[name]):
                numbers = self._secret_values.setdefault(name, {})
                changes[name] = secrets.numbered(hidden, numbers.setdefault(repr(given[name]), len(numbers) + 1))
        return shown.with_settings(changes)

    def _framework_of(self, model: object, env: dict[str, str], plan: Plan) -> str:
        if not isinstance(model, str) or len(options := catalog.frameworks_for(model)) == 1:
            return options[0] if isinstance(model, str) else DEFAULT_FRAMEWORK
        for framework in options:
            if framework != options[0] and not self._has(framework, plan):
                continue
            if values.match(model, [*catalog.BUILT_IN[framework], *self.machine(framework, env, plan).classifiers]):
                return framework
        return options[0]

    def _has(self, framework: str, plan: Plan) -> bool:
        try:
            self._site.call(interpreters.require, framework, plan.python.get(framework))
        except ProfkitError:
            return False
        return True

    def machine(self, framework: str, env: dict[str, str], plan: Plan) -> m.Machine:
        # Of all variables, only those that hide devices change the answer, and each asking costs an import.
        python = plan.python.get(framework)
        key = (framework, python, *sorted(item for item in env.items() if "VISIBLE_DEVICES" in item[0]))
        if key not in self._machines:
            self._site.call(interpreters.require, framework, python)
            try:
                with closing(self._site.worker(framework, env, plan, DEFAULT_TIMEOUT_S)) as worker:
                    self._machines[key] = worker.ask(m.Describe(), m.Machine)
            except WorkerFailed as error:
                hint = "Check the values of --env." if env else "`profkit doctor` checks the installation."
                raise ProfkitError(f"Cannot start {framework}. {error}", hint) from None
        return self._machines[key]

    def validate(self, jobs: list[Job]) -> None:
        by_source: dict[tuple[object, ...], list[Job]] = {}
        for job in jobs:
            key = (job.config.model, job.config.framework, job.config.revision, job.source.pickled)
            by_source.setdefault(key, []).append(job)
        for same in by_source.values():
            if same[0].config.script and (python := same[0].plan.python.get(DEFAULT_FRAMEWORK)):
                interpreters.require(UNKNOWN, python)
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


def device_id(device: str) -> str:
    """The machine's name for a config's device."""
    return "cuda:0" if device == "cuda" else device


def memory_of(device: str, found: m.Machine) -> int | None:
    """What a trial can have of it."""
    sizes = [gpu["memory_bytes"] for gpu in found.environment["gpus"] if gpu["device"] == device_id(device)]
    return min(filter(None, [*sizes, found.free_bytes.get(device_id(device))]), default=None)


def _device(asked: str | None, found: m.Machine) -> str:
    if asked is None:
        asked = next(iter(found.devices), "cpu").removesuffix(":0")
    if asked == "cpu" or device_id(asked) in found.devices:
        return asked
    kind = asked.partition(":")[0]
    if any(name.startswith(kind) for name in found.devices):
        raise ProfkitError(f"There is no device {asked}.", f"Choose from cpu, {', '.join(found.devices)}.")
    raise ProfkitError(f"No {kind.upper()} GPU is available.", f"{found.advice[kind]}, or use --device cpu.")


def _pickled(builder: Callable[..., Any]) -> Source:
    import cloudpickle

    if (hasattr(builder, "parameters") or hasattr(builder, "trainable_weights")) and not isinstance(builder, type):
        hint = "Pass a function that builds it, so that each trial gets a fresh one."
        raise ProfkitError(f"`model` is a built {type(builder).__name__}.", hint)
    try:
        pickled = cloudpickle.dumps(builder)
    except Exception as error:
        hint = "Create what it needs inside the function, or move it to a file and give file.py:function."
        raise ProfkitError(f"The model's function cannot be sent to a worker: {error}.", hint) from None
    return Source(target=":", pickled=pickled, paths=[path or "." for path in sys.path])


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
