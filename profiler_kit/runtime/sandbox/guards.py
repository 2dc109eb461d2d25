"""Patch a library as it is imported, and end the trial if a patch that protects the user cannot be installed."""

from collections.abc import Callable
from operator import attrgetter
from types import ModuleType
from typing import Any

import wrapt

Function = Callable[..., Any]

Guards = dict[str, Callable[[ModuleType], None]]
"""For each module's name, the function that patches it. One that cannot do so raises."""


def install(guards: Guards, harm: str, hint: str, refuse: Callable[[str], None]) -> None:
    """`refuse` ends the trial. An exception would not do: scripts catch those around an import."""

    def guard(module: ModuleType) -> None:
        if not getattr(module, "__file__", None):
            return  # A plain folder of that name, as W&B leaves in a project.
        try:
            guards[module.__name__](module)
        except Exception as error:
            version = getattr(module, "__version__", None)
            library = f"{module.__name__} {version}" if version else module.__name__
            refuse(f"profkit cannot keep {library} from {harm} ({type(error).__name__}: {error}). {hint}")

    for name in guards:
        wrapt.register_post_import_hook(guard, name)


def wrap_if_present(module: str, name: str, wrapper: Function) -> None:
    """For a patch that is only a convenience, since the kernel refuses the writes that it would redirect."""

    def wrap(imported: ModuleType) -> None:
        try:
            attrgetter(name)(imported)
        except AttributeError:
            return  # Another version.
        wrapt.wrap_function_wrapper(imported, name, wrapper)

    wrapt.register_post_import_hook(wrap, module)
