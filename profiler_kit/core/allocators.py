"""The allocators that `--allocator` names: what starts a process with one, and which one a process has.

They are the C library's business, so they are alike for every framework and for scripts.
"""

import ctypes
import ctypes.util
import os
import platform
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from profiler_kit.core import shell
from profiler_kit.core.errors import Unsupported

DEFAULT, RETAIN = "default", "retain"
RETAINING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(16 << 30)}
"""glibc then takes every block from the heap, and gives none of the heap back."""

_IN_THE_SHELL = "# in the shell, before Python starts:"
"""Stored recipes start with this, so it never changes."""

LIBRARIES = {"tcmalloc": ("tcmalloc_minimal", "tcmalloc"), "jemalloc": ("jemalloc",), "mimalloc": ("mimalloc",)}
NAMES = (DEFAULT, RETAIN, *LIBRARIES)

VARIABLE = "PROFKIT_ALLOCATOR"
"""Carries the name to the machine that starts the process, since only that knows where the library lies."""

_PACKAGES = {"tcmalloc": "libtcmalloc-minimal4", "jemalloc": "libjemalloc2", "mimalloc": "libmimalloc-dev"}


def variables(name: str, environ: Mapping[str, str]) -> dict[str, str]:
    """The environment variables that start a process with this allocator, to add to `environ`."""
    if name == DEFAULT:
        return {}
    if platform.libc_ver()[0] != "glibc":
        raise Unsupported(f"--allocator {name} needs Linux with glibc.")
    if name == RETAIN:
        return RETAINING
    for library in LIBRARIES[name]:
        in_environment = min(map(str, Path(sys.prefix, "lib").glob(f"lib{library}.so*")), default=None)  # As conda's.
        if found := in_environment or ctypes.util.find_library(library):
            return {"LD_PRELOAD": " ".join(filter(None, [found, environ.get("LD_PRELOAD")]))}
    raise Unsupported(f"This machine has no {name}. On Debian and Ubuntu, its package is {_PACKAGES[name]}.")


def available() -> list[str]:
    """The allocators that this machine has, besides the default."""
    found = []
    for name in NAMES[1:]:
        with suppress(Unsupported):
            variables(name, {})
            found.append(name)
    return found


class _Symbol(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def in_use() -> str:
    """The allocator of this process, told by the library that `malloc` comes from."""
    process, found = ctypes.CDLL(None), _Symbol()
    process.dladdr(process.malloc, ctypes.byref(found))
    file = os.path.basename(os.fsdecode(found.file or b""))
    retains = file.startswith("libc.so") and all(os.environ.get(name) == value for name, value in RETAINING.items())
    return next((name for name in LIBRARIES if name in file), RETAIN if retains else DEFAULT)


def line(name: str) -> str:
    """The command that gives the user's own process this allocator."""
    try:
        added = variables(name, {})
    except Unsupported:
        added = {"LD_PRELOAD": f"lib{name}.so"}
    return "export " + " ".join(f"{key}={shell.quote(value)}" for key, value in added.items())


def recipe(name: str) -> list[str]:
    """That command as the start of a recipe, which is Python."""
    return [_IN_THE_SHELL, f"# {line(name)}"]


def split(lines: list[str]) -> tuple[list[str], list[str]]:
    """A recipe's shell commands, and its Python."""
    is_there = len(lines) > 1 and lines[0] == _IN_THE_SHELL
    return ([lines[1].removeprefix("# ")], lines[2:]) if is_there else ([], lines)
