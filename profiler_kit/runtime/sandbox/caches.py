"""The caches of downloads and compiled code. A trial may add to them, or each would fetch and compile all again."""

import os
from contextlib import suppress
from pathlib import Path

_ANY = ".*"
_HUB = r"\.locks|\w+s--.+"
_DATASETS = r"downloads|.+___.+|json|csv|parquet|arrow|text|generator|webdataset|\w+folder"

# A variable, its default in the home folder, and the caches in that folder. A variable may name a folder that holds
# other things too, so each cache has a pattern of the entries that are its own.
_CACHES = (
    ("HF_HOME", "{cache}/huggingface", dict.fromkeys(("hub", "datasets", "modules", "xet"), _ANY)),
    ("HF_HUB_CACHE", None, {"": _HUB}),
    ("HF_DATASETS_CACHE", None, {"": _DATASETS}),
    ("TORCH_HOME", "{cache}/torch", {"hub": _ANY}),
    ("TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions", {"": r"py\d+\w*"}),
    ("TORCHINDUCTOR_CACHE_DIR", None, {"": r"[a-z2-7]{2}|fxgraph|aotautograd|triton|cache|locks"}),
    ("TRITON_CACHE_DIR", "{home}/.triton/cache", {"": r"[\w-]{32,}"}),
    ("CUDA_CACHE_PATH", "{home}/.nv/ComputeCache", {"": "[0-9a-f]"}),
)


def caches(scratch: Path) -> dict[str, str]:
    """Each one's folder and pattern. Where the user has none yet, its variable is set to a folder in `scratch`."""
    home, found = os.path.expanduser("~"), {}
    cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    for name, default, parts in _CACHES:
        root = os.path.expanduser(os.environ.get(name, default.format(home=home, cache=cache) if default else ""))
        if default and not os.path.isdir(root):  # We make no folder of the user's.
            root = os.environ[name] = str(scratch / name)
        for part, pattern in parts.items() if root else ():
            with suppress(OSError):
                os.makedirs(folder := os.path.realpath(os.path.join(root, part)), exist_ok=True)
                found[folder] = pattern
    return found
