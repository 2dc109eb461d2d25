"""TensorBoard without TensorFlow, which it would load wherever that is installed: ten seconds and 500 MB."""

import sys
from importlib import metadata, util
from types import SimpleNamespace
from typing import Any


def _pkg_resources() -> Any:
    """What TensorBoard before 2.21 uses of a module that setuptools no longer has."""
    from packaging.version import Version

    def entry_points(group: str) -> list[Any]:
        return [SimpleNamespace(resolve=each.load) for each in metadata.entry_points(group=group)]

    return SimpleNamespace(iter_entry_points=entry_points, parse_version=Version)


if __name__ == "__main__":
    sys.modules["tensorflow"] = None  # type: ignore[assignment]
    if util.find_spec("pkg_resources") is None:
        sys.modules["pkg_resources"] = _pkg_resources()
    from tensorboard.main import run_main

    run_main()
