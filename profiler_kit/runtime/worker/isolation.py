"""Make sure that another commit is measured, and not the working tree."""

import os
import sys

from profiler_kit.core.catalog import Source
from profiler_kit.core.errors import ProfkitError


def check_isolation(source: Source) -> None:
    """Another commit that imported from the working tree would be compared with itself."""
    if source.off_limits is None:
        return
    installed = (sys.prefix + os.sep, sys.base_prefix + os.sep)
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file) or name.startswith(("profiler_kit", "__m")):
            continue
        if not file.startswith(installed) and os.path.realpath(file).startswith(source.off_limits + os.sep):
            raise ProfkitError(
                f"The baseline commit imported {name} from the working tree ({file}).",
                "Commit that file, or import it by a path relative to the model's file or the script.",
            )
