"""From a model and one value of each axis to a job."""

import sys
from collections.abc import Callable
from typing import Any

from msgspec import structs

from profiler_kit.analysis.results import measurement_of
from profiler_kit.core import catalog, values
from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.core.measurement import Measurement
from profiler_kit.core.result import Result, Run
from profiler_kit.measure.request.machines import Machines, device_id, memory_of
from profiler_kit.measure.request.stored_secrets import with_secrets
from profiler_kit.measure.request.studies import is_all
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.schedule.jobs import NOT_POOLED, Job
from profiler_kit.measure.workers import host, interpreters


def packages_needed(study: Study, here: bool) -> list[str]:
    """The optional packages that the models need. Also fails at once on a missing file."""
    needed = []
    for model in study.axes["model"]:
        if not isinstance(model, str) or not (":" in model or model.endswith(".py")):
            continue
        model = catalog.canonical(model, DEFAULT_FRAMEWORK, [])
        catalog.source_of(model)
        if package := catalog.needs_package(model):
            if here:
                interpreters.require(DEFAULT_FRAMEWORK, study.plan.python.get(DEFAULT_FRAMEWORK), (package,))
            needed.append(package)
    return needed


def models(study: Study) -> list[Any]:
    frameworks = [name for name in study.axes.get("framework", []) if name != AS_IS] or [DEFAULT_FRAMEWORK]
    first, *more = (catalog.BUILT_IN[name] for name in frameworks)
    everything = [name for name in first if all(values.match(name, others) for others in more)]
    return [name for given in study.axes["model"] for name in (everything if is_all(given) else [given])]


def job(model: str | Callable[..., Any], choice: dict[str, Any], study: Study, machines: Machines) -> Job:
    choice = {name: value for name, value in choice.items() if name not in AXES or value != AS_IS}

    def keyed(kind: str) -> dict[str, Any]:
        return {name.split(".", 1)[1]: value for name, value in choice.items() if name.startswith(f"{kind}.")}

    env = keyed("env")
    framework = choice.get("framework") or machines.framework_of(model, env, study.plan)
    found = machines.machine(framework, env, study.plan)
    device = machines.device(choice.get("device"), framework, env, study.plan)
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
        or host.default_threads(env, choice.get("ranks", 1), machines.site.reserved_cores),
        args=keyed("arg"),
        set=keyed("set"),
        env=env,
        **study.fixed,
    )
    measurement = Measurement(
        config=config.without_secrets(),
        study=study.name,
        plan=study.plan,
        device_name=found.devices.get(device_id(device)) or machines.host["cpu"],
    )
    return Job(config, source, measurement, device_memory_bytes=memory_of(device, found), find_max_batch=size == "max")


def stored_job(run: Run, result: Result, machines: Machines) -> Job:
    config = with_secrets(result.config, values.literal)
    found = machines.machine(config.framework, config.env, result.plan)
    if result.code is None or result.code.file is None:
        raise ProfkitError(f"{config.model} is in no file, so its run cannot be resumed.", "Start a new run.")
    try:
        source = catalog.source_of(
            catalog.canonical(config.model, config.framework, found.classifiers), config.framework
        )
    except ProfkitError as error:
        raise ProfkitError(error.message, "Resume from the folder in which the run began.") from None
    if config.device != "cpu" and found.devices.get(device_id(config.device)) != result.device_name:
        raise ProfkitError(f"Run {run.id} began on a {result.device_name}, which {config.device} is not.", NOT_POOLED)
    return Job(config, source, measurement_of(result), device_memory_bytes=memory_of(config.device, found))


def file_of(job: Job) -> str | None:
    if job.source.pickled or not catalog.is_users(job.config.model):
        raise ProfkitError(
            f"--against compares commits of your own code, and {job.config.model} is not in a file of yours.",
            "Give the model as file.py:function.",
        )
    where = job.source.target.rpartition(":")[0]
    return where if where.endswith(".py") else None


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
