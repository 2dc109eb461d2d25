"""This process's place in the user's job: its rank, the file that it runs, its MLflow run and the shells above it."""

import os
import sys
from contextlib import suppress

import psutil

from profiler_kit.core.values import absolute_uri
from profiler_kit.runtime import functions

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish", "csh", "tcsh", "busybox")


def rank() -> tuple[int, int]:
    """This process's rank, and how many there are. Lightning and `mp.spawn` tell only the process group."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    with suppress(KeyError, ValueError):
        if "LOCAL_WORLD_SIZE" in os.environ:  # Only a launcher sets this one. The others may be left over.
            return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    return 0, 1


def main_file() -> str | None:
    """The script. An installed command's is only a stub, so there it is the first file that the stub calls."""
    main = getattr(sys.modules.get("__main__"), "__file__", None)
    called = [frame.f_code.co_filename for frame in functions.frames() if not functions.is_ours(frame.f_code)]
    files = (os.path.abspath(file) for file in (main, *called[::-1]) if file and file.endswith(".py"))
    return next((file for file in files if file.isprintable()), None)


def mlflow_run() -> tuple[str, str] | None:
    """The tracking URI and the id of the run that the script has open."""
    mlflow = sys.modules.get("mlflow")
    if not (active := mlflow and hasattr(mlflow, "active_run") and mlflow.active_run()) or mlflow is None:
        return None
    return absolute_uri(mlflow.get_tracking_uri()), active.info.run_id


def shells_below(pid: int) -> list[psutil.Process]:
    """Those between that process and this one, the outermost first."""
    shells: list[psutil.Process] = []
    for parent in psutil.Process().parents():
        if parent.pid == pid:
            return shells
        with suppress(psutil.Error):
            if os.path.basename(parent.exe()) in _SHELLS:
                shells.insert(0, parent)
    return []
