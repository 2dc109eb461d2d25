"""Make sure that each side of `--against` runs its own commit's code, from the files that it really imported."""

import os
import sys
from pathlib import Path

from profiler_kit.core.catalog import Source
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.provenance import digest, is_installed


def check_isolation(source: Source) -> None:
    """Else a commit would be compared with itself."""
    for name, module in list(sys.modules.items()) if source.off_limits or source.own_code else ():
        file = getattr(module, "__dict__", {}).get("__file__")
        if not isinstance(file, str) or not os.path.isabs(file) or name.startswith(("profiler_kit", "__m")):
            continue
        if is_installed(file):
            if name in source.own_code and digest(Path(file)) not in source.own_code[name]:
                side = "that commit's" if source.off_limits else "the working tree's"
                raise ProfkitError(
                    f"{name} was imported from an installed copy ({file}), which is not {side} code.",
                    "Install the project again, or with `pip install -e`.",
                )
        elif source.off_limits and os.path.realpath(file).startswith(source.off_limits + os.sep):
            raise ProfkitError(
                f"The baseline commit imported {name} from the working tree ({file}).",
                "Commit that file, or import it by a path relative to the model's file or the script.",
            )
