"""Notice other profkit runs that are measuring on this machine, whoever started them."""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


class Neighbours:
    """Each run holds a lock on a file in a shared folder. The kernel lifts it however the run ends."""

    def __init__(self, folder: Path, own: str) -> None:
        self._folder, self._own = folder, own
        self._changed_at = self._last_change()

    def seen(self) -> bool:
        """Whether another run is measuring now, or came or went since this was last asked."""
        before, self._changed_at = self._changed_at, self._last_change()
        return before != self._changed_at or any(map(_is_held, _others(self._folder, self._own)))

    def _last_change(self) -> int | None:
        with suppress(OSError):
            return self._folder.stat().st_mtime_ns
        return None


@contextmanager
def announced() -> Iterator[Neighbours]:
    import fcntl  # Windows has none, and can still read runs and traces.

    folder, name, descriptor = Path(tempfile.gettempdir(), "profkit-measuring"), secrets.token_hex(8), None
    with suppress(OSError):  # Where this fails, the finding for a busy machine is still there.
        with suppress(FileExistsError):
            folder.mkdir()
            folder.chmod(0o1777)
        if not folder.is_symlink():
            # Locked before it has its name, or another run could take it for a dead one's.
            descriptor = os.open(folder / f".{name}", os.O_CREAT | os.O_EXCL | os.O_RDONLY, 0o444)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            os.rename(folder / f".{name}", folder / name)
            for path in _others(folder, name):
                if not _is_held(path):
                    with suppress(OSError):
                        path.unlink()
    try:
        yield Neighbours(folder, name)
    finally:
        if descriptor is not None:
            with suppress(OSError):
                (folder / name).unlink()
            os.close(descriptor)


def _others(folder: Path, own: str) -> list[Path]:
    return [path for path in folder.glob("[0-9a-f]" * 16) if path.name != own]


def _is_held(path: Path) -> bool:
    import fcntl

    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False
