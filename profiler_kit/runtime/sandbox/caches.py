"""The caches of downloads and compiled code. A trial may add to them, or each would fetch and compile all again."""

import os
import re
from contextlib import suppress
from pathlib import Path

from profiler_kit.runtime.sandbox.copies import NEW_ENTRY

_HUB = r"\.locks|\w+s--.+"
_DATASETS = r"downloads|.+___.+|json|csv|parquet|arrow|text|generator|webdataset|\w+folder|.*\.lock"

# A variable, its default, and a pattern of the entries that are the cache's own. Its folder may hold other things too.
_CACHES = (
    ("HF_HOME", "{cache}/huggingface", "hub|datasets|modules|xet"),
    ("HF_HUB_CACHE", None, _HUB),
    ("HF_DATASETS_CACHE", None, _DATASETS),
    ("TORCH_HOME", "{cache}/torch", "hub"),
    ("TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions", r"py\d+\w*"),
    ("TORCHINDUCTOR_CACHE_DIR", None, "[a-z2-7]{2}|fxgraph|aotautograd|triton|cache|locks"),
    ("TRITON_CACHE_DIR", "{home}/.triton/cache", r"[0-9A-Z]{32,}|[0-9a-f]{32,}|[\w-]{43}"),
    ("CUDA_CACHE_PATH", "{home}/.nv/ComputeCache", "[0-9a-f]|index"),
)
_ONLY_A_CACHE = re.compile("cache|triton|inductor|extensions", re.IGNORECASE)
"""In a folder of such a name, a new entry is the cache's whatever it is called."""


def caches(scratch: Path, named: list[str]) -> dict[str, str]:
    """Each one's folder and pattern. Where the user has none yet, its variable is set to a folder in `scratch`.

    `named` are the paths that the script was given, which may be where it saves.
    """
    home, found = os.path.expanduser("~"), dict[str, str]()
    cache = os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache"
    for name, default, pattern in _CACHES:
        root = os.path.expanduser(os.environ.get(name, default.format(home=home, cache=cache) if default else ""))
        if default and not os.path.isdir(root):  # We make no folder of the user's.
            root = os.environ[name] = str(scratch / name)
        with suppress(OSError):
            os.makedirs(root, exist_ok=True)  # An empty variable ends here.
            folder = os.path.realpath(root)
            is_named = any(Path(path).is_relative_to(folder) for path in named)
            if _ONLY_A_CACHE.search(os.path.basename(folder)) and not is_named and not name.endswith("_HOME"):
                pattern += f"|{NEW_ENTRY}"
            found[folder] = "|".join(filter(None, [found.get(folder), pattern]))
    return found
