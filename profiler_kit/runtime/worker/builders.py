"""Find a model's builder and call it. Built-in models come this way too."""

import importlib
import importlib.util
import inspect
import os
import pickle
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from profiler_kit.core.catalog import Source
from profiler_kit.core.config import Config
from profiler_kit.core.errors import ProfkitError, Unsupported
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.values import suggest
from profiler_kit.core.workload import Workload
from profiler_kit.runtime.worker.isolation import check_isolation

Builder = Callable[..., Any]


def find_builder(source: Source) -> Builder:
    where, _, name = source.target.rpartition(":")
    sys.dont_write_bytecode = True  # The user's tree stays as it is.
    sys.argv = [where]  # Their script may parse arguments on import.
    if source.cwd:
        os.chdir(source.cwd)
    if source.pickled is not None:
        _import_from(source.paths)
        return pickle.loads(source.pickled)
    if where.endswith(".py"):
        module = _import_file(Path(where), source.paths)
    else:
        _import_from([] if where.startswith("profiler_kit_models.") else [os.getcwd(), *source.paths])
        module = _import_module(where)
    check_isolation(source)

    found: Any = module
    for part in name.split("."):
        if not hasattr(found, part):
            names = [key for key, value in vars(found).items() if callable(value) and key[0] != "_"]
            hint = suggest(part, names, f"Add `def {part or 'build'}(batch_size)` and return a Workload from it.")
            raise ProfkitError(f"{Path(where).name} has no function named {name!r}.", hint)
        found = getattr(found, part)
    if not callable(found):
        hint = "Name a function that takes `batch_size` and returns a Workload."
        raise ProfkitError(f"{name} in {Path(where).name} is a {type(found).__name__}, not a function.", hint)
    # `model = Net()` is callable too, but calling it would run it.
    is_model = hasattr(found, "parameters") or hasattr(found, "trainable_weights")
    return (lambda: found) if is_model and not inspect.isclass(found) else found


def arguments(builder: Builder, source: Source, config: Config) -> dict[str, Any]:
    signature = inspect.signature(builder)
    named = {
        name: parameter
        for name, parameter in signature.parameters.items()
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    ours: dict[str, Any] = {"batch_size": config.batch_size, "input_shape": config.input_shape}
    if FRAMEWORKS[config.framework].built_in_layout:
        ours["memory_format"] = config.memory_format
    free = [name for name in named if name not in ours and name not in source.args]
    for key in config.args:
        if key in ours:
            raise ProfkitError(f"--arg cannot set {key}.", f"Use --{key.replace('_', '-')}.")
        if key in source.args or (key not in named and not takes_any):
            hint = suggest(key, free) if free else "It takes none."
            raise ProfkitError(f"{config.model} takes no argument {key!r}.", hint)
    given = {name: value for name, value in ours.items() if name in named and value is not None}
    given |= source.args | config.args
    for name, parameter in named.items():
        if name not in given and parameter.default is parameter.empty:
            option = "--input-shape" if name == "input_shape" else f"--arg {name}=VALUE"
            raise ProfkitError(f"{config.model} needs the argument {name!r}.", f"Give it with {option}.")
    return given


def build(builder: Builder, source: Source, config: Config) -> Any:
    given, framework = arguments(builder, source, config), FRAMEWORKS[config.framework]
    if framework.built_in_layout and config.memory_format != framework.memory_format and "memory_format" not in given:
        raise Unsupported(
            f"A {config.framework} model is built for its layout. Give {config.model} a `memory_format` parameter, "
            "and make the model and the batch in that layout."
        )
    try:
        built = builder(**given)
    except TypeError as error:
        # A builder that passes its keywords on cannot be checked beforehand.
        for key in config.args:
            if f"unexpected keyword argument {key!r}" in str(error):
                raise ProfkitError(f"{config.model} takes no argument {key!r}.", "Check --arg.") from None
        raise
    if isinstance(built, Workload):
        if built.batch is None and built.batches is None and built.loss is None and built.predict is None:
            raise ProfkitError(f"The workload of {config.model} has no batch.", "Give it `batch` or `batches`.")
        if "batch_size" not in given:
            raise ProfkitError(
                f"{config.model} has no `batch_size` parameter, so its throughput would be a guess.",
                "Write it as `def build(batch_size)`, and make the batch that large.",
            )
        if config.input_shape and "input_shape" not in given:
            raise ProfkitError(
                f"{config.model} makes its own batch, so --input-shape would change nothing.",
                "Leave it out, or use a builder that has an `input_shape` parameter.",
            )
    return built


def _import_from(folders: list[str]) -> None:
    """After the standard library, which they must not shadow, and before installed packages."""
    standard = (sysconfig.get_path("stdlib"), sysconfig.get_config_var("DESTSHARED"))
    at = 1 + max((i for i, path in enumerate(sys.path) if path in standard or path.endswith("lib-dynload")), default=-1)
    rest = [path for path in sys.path[at:] if path not in folders]
    sys.path[at:] = [*dict.fromkeys(folders), *rest]


def _import_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise ProfkitError(f"{name!r} is not a module's name.", "Give file.py:function or package.module:function.")
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        hint = "Run from the folder that holds it, install it, or give a path such as train.py:build."
        raise ProfkitError(f"There is no module {name}.", hint) from None


def _import_file(path: Path, paths: list[str]) -> ModuleType:
    root = path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    parts = path.relative_to(root).with_suffix("").parts
    if root != path.parent and all(part.isidentifier() for part in parts):
        # A file inside a package may use relative imports.
        _import_from([str(root), os.getcwd(), *paths, str(path.parent)])
        return importlib.import_module(".".join(parts))
    _import_from([str(path.parent), os.getcwd(), *paths])
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names or not path.stem.isidentifier()
    name = "profkit_user_model" if taken else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None  # True of every .py file.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
