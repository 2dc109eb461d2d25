"""Make sure that each side of `--against` runs its own commit's code, from the files that it really imported."""

import json
import os
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

from profiler_kit.core.catalog import Source
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.provenance import digest, is_installed


def check_main_file(source: Source, file: str | None) -> None:
    """A shell script may name its Python file by a path that leads into the working tree."""
    real = Path(file or "/").resolve()
    is_own = is_installed(real) or real.is_relative_to(source.own_tree or "")
    if source.off_limits and real.is_relative_to(source.off_limits) and not is_own:
        raise ProfkitError(
            f"The baseline commit ran the working tree's {file}.",
            "Commit that file, and start it by a path relative to the folder that profkit is run in.",
        )


def check_isolation(source: Source) -> None:
    """Else a commit would be compared with itself."""
    if source.own_tree is None:
        return
    for name, module in list(sys.modules.items()):
        file, top = getattr(module, "__dict__", {}).get("__file__"), name.partition(".")[0]
        if not isinstance(file, str) or not os.path.isabs(file) or name.startswith(("profiler_kit", "__m")):
            continue
        if top in sys.stdlib_module_names:
            continue
        # Resolving each of a framework's files would add half a second to every trial.
        real = Path(file) if (installed := is_installed(file)) else Path(file).resolve()
        if not installed and real.is_relative_to(source.own_tree):
            continue
        if source.off_limits and not installed and real.is_relative_to(source.off_limits):
            raise ProfkitError(
                f"The baseline commit imported {name} from the working tree ({file}).",
                "Commit that file, or import it by a path relative to the model's file or the script.",
            )
        digests = source.own_code.get(name.replace(".", "/") + ("/__init__.py" if real.stem == "__init__" else ".py"))
        if digests:
            is_foreign = digest(real) not in digests
        else:
            is_foreign = bool(source.off_limits) and top in _installed_from(source.off_limits)
        if is_foreign:
            side = "that commit's" if source.off_limits else "the working tree's"
            raise ProfkitError(
                f"{name} was imported from an installed copy ({file}), which is not shown to be {side} code.",
                "Install the project again from this checkout, or with `pip install -e`.",
            )


@cache
def _installed_from(repository: str) -> set[str]:
    """The top-level modules that pip built from it, whatever its layout."""
    names: set[str] = set()
    for package in metadata.distributions():
        url = json.loads(package.read_text("direct_url.json") or "{}").get("url", "")
        if f"{url}/".startswith(f"{Path(repository).as_uri()}/") and not url.endswith((".whl", ".tar.gz")):
            names |= {file.parts[0].partition(".")[0] for file in package.files or ()}
    return names
