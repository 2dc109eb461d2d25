"""The user's code, packed for a machine that shares no disk with this one.

Ray's `runtime_env` does not serve. It uploads folders only as the cluster is joined, when another commit's export does
not exist yet. It also limits no file's size, and does not keep several folders in their places beside each other.
"""

import os
from pathlib import Path

from msgspec import structs

from profiler_kit.core.catalog import Source
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.provenance import is_installed

ENDINGS = (".py", ".yaml", ".yml", ".json", ".toml", ".cfg", ".ini", ".txt")
MAX_FILE_BYTES = 1_000_000
MAX_BYTES = 100_000_000
_LEFT_OUT = ("__pycache__", "node_modules", "site-packages", "profkit-runs", "mlruns")


def folders_of(source: Source) -> list[str]:
    """Those that the model may import from or read, less what is installed."""
    folders = [os.path.abspath(path) for path in (source.cwd, *source.paths) if path]
    if (where := source.target.rpartition(":")[0]).endswith(".py"):
        folder = Path(where).parent
        while (folder.parent / "__init__.py").is_file() and folder != folder.parent:
            folder = folder.parent
        folders.append(str(folder))
    return [folder for folder in dict.fromkeys(folders) if not is_installed(folder)]


def pack(folder: str) -> dict[str, bytes]:
    """Code and small settings files, by their absolute paths. Hidden files stay here."""
    files, size = {}, 0
    for parent, inner, names in os.walk(folder):
        inner[:] = [
            name
            for name in inner
            if name[0] != "." and name not in _LEFT_OUT and not os.path.exists(f"{parent}/{name}/pyvenv.cfg")
        ]
        for path in (Path(parent, name) for name in names if name.endswith(ENDINGS) and name[0] != "."):
            if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= MAX_FILE_BYTES:
                files[str(path)] = path.read_bytes()
                size += len(files[str(path)])
        if size > MAX_BYTES:
            hint = "Run from a folder that holds only the model's code."
            raise ProfkitError(f"{folder} holds over {MAX_BYTES // 10**6} MB of code and settings to ship.", hint)
    return files


def unpack(folder: str, files: dict[str, bytes], root: Path) -> None:
    Path(f"{root}{folder}").mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        target = Path(f"{root}{path}")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(content)


def moved(source: Source, root: str) -> Source:
    """The source as it lies under a node's `root`."""
    in_file = source.target.rpartition(":")[0].endswith(".py")
    return structs.replace(
        source,
        target=root + source.target if in_file else source.target,
        cwd=source.cwd and root + source.cwd,
        paths=[root + path for path in map(os.path.abspath, source.paths) if not is_installed(path)],
    )
