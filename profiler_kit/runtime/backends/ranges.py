"""Named ranges for a profiler, whichever framework's it is."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from profiler_kit.runtime.backends import Mark

Range = Callable[[str], AbstractContextManager[Any]]


def run_in_phases(run: Callable[[Mark], None], phases: tuple[str, ...], new_range: Range) -> None:
    names = iter(phases)
    with ExitStack() as open_range:

        def mark() -> None:
            open_range.close()
            if name := next(names, None):
                open_range.enter_context(new_range(name))

        mark()
        run(mark)


def module_label(path: str, module: object) -> str:
    # Profilers write names into their JSON unescaped, and TensorFlow's reads what follows a # as arguments.
    return re.sub(r'["#\\\x00-\x1f]', "_", f"module: {path}{' ' * bool(path)}({type(module).__name__})")
