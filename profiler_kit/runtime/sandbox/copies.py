"""The files as a trial sees them: the originals, and over them the copies that its writes went to.

A path's copy is the same path under `copies/`. A marker in `removed/` hides an original, and one in `added/` says that
the trial itself made that entry of a cache. All of this state is on disk, so all of a trial's processes share it.
"""

import errno
import hashlib
import io
import mmap
import os
import posix
import re
import shutil
import stat
import sys
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

REDIRECTED = 0x7FFFFF70 if sys.platform == "linux" else None
"""A `dir_fd`, which Linux ignores beside an absolute path. The supervisor is not asked about a call that has it."""

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
SHARED_MEMORY = "/dev/shm"
NEW_ENTRY = "/"
"""In a cache's pattern, it stands for any entry that does not exist yet."""

_SPECIAL = re.compile(r"/(proc|sys|dev(?!/shm(/|$)))(/|$)")
_TENSOR = re.compile(r"/dev/shm/torch_\d+_\d+_\d+")
_SLOTS = 1 << 18
_ANY = _SLOTS
_CHANGED_WITHIN, _WRITTEN, _MADE_OR_REMOVED, _LINK, _ENTERED = 1, 2, 4, 8, 16
_open = io.open


def is_special(path: str) -> bool:
    """Whether it is a device or a file of the kernel's, which holds nothing of the user's."""
    return bool(_SPECIAL.match(path))


def mode_of(path: str) -> int:
    """The mode of the real file at a path, or 0 where there is none."""
    try:
        return posix.lstat(path, dir_fd=REDIRECTED).st_mode
    except OSError:
        return 0


def _error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


class Copies:
    """A copy-on-write view of the file system. Its methods take absolute paths."""

    def __init__(self, folder: str, shm: str, writable: list[str], caches: dict[str, str]) -> None:
        """
        `shm` holds the copies of shared memory. In `writable` a write needs no copy. `caches` has a pattern for each
        cache, of the entries that are its own.
        """
        self._folder, self._copies, self._shm_copies = folder, f"{folder}/copies", f"{shm}/copies"
        self._writable = tuple(f"{each}/" for each in (folder, shm, *writable))
        self._caches = caches
        if not mode_of(f"{folder}/names"):
            for each in (self._copies, f"{folder}/removed", f"{folder}/added", self._shm_copies + SHARED_MEMORY):
                os.makedirs(each)
            with _open(f"{folder}/names", "wb") as file:
                file.write(bytes(_SLOTS + 1))  # A sparse file would end its writer with SIGBUS on a full disk.
        # Most reads are of the dataset, and must not get slower. This table says which names were never written.
        with _open(f"{folder}/names", "r+b") as file:
            self._names = mmap.mmap(file.fileno(), 0)

    def _slot(self, path: str) -> int:
        return zlib.crc32(path[path.rfind("/") + 1 :].encode(errors="replace")) % _SLOTS

    def _note(self, path: str, change: int = _WRITTEN) -> None:
        for slot in (self._slot(path), _ANY):
            self._names[slot] |= change

    def note_entered(self) -> None:
        """A process may now have a folder of the copies as its working folder."""
        self._names[_ANY] |= _ENTERED

    def is_untouched(self, path: str) -> bool:
        """Whether it surely leads to an original, unless its last part is a link. The path may be relative."""
        names = self._names
        if names[zlib.crc32(path[path.rfind("/") + 1 :].encode("utf-8", "replace")) % _SLOTS] or path[-1:] in "/.":
            return False
        if (changes := names[_ANY]) & _ENTERED and path[0] != "/":
            return False
        # Through a changed link, or back out of a changed folder, any name may lead elsewhere.
        changes &= _LINK | _MADE_OR_REMOVED if "../" in path else _LINK
        return not (changes and any(names[self._slot(part)] & changes for part in path.split("/")))

    def _marker(self, kind: str, path: str) -> str:
        return f"{self._folder}/{kind}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _root(self, path: str) -> str:
        """Shared memory stays in memory."""
        return self._shm_copies if f"{path}/".startswith(f"{SHARED_MEMORY}/") else self._copies

    def copy_of(self, path: str) -> str:
        return self._root(path) + path

    def original_of(self, path: str) -> str:
        """The kernel names an open file or a working folder by where it really is."""
        if not path.startswith((self._copies, self._shm_copies)):
            return path
        return path.removeprefix(self._copies).removeprefix(self._shm_copies) or "/"

    def tensor_file(self, path: str) -> str | None:
        """A loader's workers make and remove such a file for every tensor, so it is found without a search."""
        return self._shm_copies + path if _TENSOR.fullmatch(path) else None

    def is_writable(self, resolved: str) -> bool:
        return f"{resolved}/".startswith(self._writable)

    def visible(self, resolved: str) -> str:
        """What stands at a path. A folder that has both an original and a copy is its original."""
        if self._names[_ANY] & _LINK and self._is_below_a_removed_link(resolved):
            return self.copy_of(resolved)
        if not (changes := self._names[self._slot(resolved)] & ~_CHANGED_WITHIN):
            return resolved
        copy = self.copy_of(resolved)
        if changes != _WRITTEN and mode_of(self._marker("removed", resolved)):
            return copy
        mode = mode_of(copy)
        return copy if mode and not (stat.S_ISDIR(mode) and mode_of(resolved)) else resolved

    def _is_below_a_removed_link(self, resolved: str) -> bool:
        while resolved := resolved.rpartition("/")[0]:
            if self._names[self._slot(resolved)] & _LINK and mode_of(self._marker("removed", resolved)):
                return True
        return False

    def is_merged(self, resolved: str) -> bool:
        """Whether it is an original folder in which the trial has changed something."""
        noted = self._names[self._slot(resolved)]
        return bool(noted) and stat.S_ISDIR(mode_of(self.copy_of(resolved))) and self.visible(resolved) == resolved

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """With links followed as the trial sees them."""
        follow = follow or path.endswith(("/", "/."))
        done, rest, links = "", [part for part in self.original_of(path).split("/") if part not in ("", ".")], 0
        while rest:
            if done in ("/dev", "/proc", "/sys") and is_special(special := "/".join([done, *rest])):
                return special
            part = rest.pop(0)
            done = done.rpartition("/")[0] if part == ".." else f"{done}/{part}"
            if part == ".." or not (rest or follow):
                continue
            if stat.S_ISLNK(mode := mode_of(seen := self.visible(done))):
                if (links := links + 1) > 40:
                    raise _error(errno.ELOOP, path)
                target = self.original_of(posix.readlink(seen, dir_fd=REDIRECTED))
                done = "" if target.startswith("/") else done.rpartition("/")[0]
                rest[:0] = [part for part in target.split("/") if part not in ("", ".")]
            elif rest and not stat.S_ISDIR(mode):
                raise _error(errno.ENOTDIR if mode else errno.ENOENT, path)
        return done or "/"

    def for_reading(self, path: str, *, follow: bool = True) -> str:
        if self.is_untouched(path) and not (follow and stat.S_ISLNK(mode_of(path))):
            return path
        return self.visible(self.resolve(path, follow=follow)) + "/" * path.endswith("/")

    def for_writing(self, path: str, *, keep: bool = True, follow: bool = True, makes: bool = True) -> str:
        """Where to write instead. With `keep`, a copy starts with the original's content."""
        resolved = self.resolve(path, follow=follow)
        if self._is_direct(resolved) or (makes and self._add_to_cache(resolved)):
            return resolved
        self._copy_folder(os.path.dirname(resolved))
        mode = mode_of(resolved) if self.visible(resolved) == resolved else 0
        if stat.S_ISDIR(mode):
            self._copy_folder(resolved)
        elif stat.S_ISLNK(mode) or stat.S_ISREG(mode):
            self._copy(resolved, keep=keep)
        elif mode:
            return resolved  # A pipe or a device holds nothing of the user's.
        self._note(resolved)
        return self.copy_of(resolved)

    def for_opening(self, path: str, flags: int) -> str:
        follow = not flags & os.O_NOFOLLOW
        if not flags & WRITING:
            return self.for_reading(path, follow=follow)
        if flags & os.O_CREAT and flags & os.O_EXCL:
            return self.for_making(path)
        resolved = self.resolve(path, follow=follow)
        self._check_writable(resolved if mode_of(self.visible(resolved)) else os.path.dirname(resolved), path)
        return self.for_writing(resolved, keep=not flags & os.O_TRUNC, follow=follow, makes=bool(flags & os.O_CREAT))

    def for_making(self, path: str, *, link: bool = False) -> str:
        """Where to make what must not exist yet."""
        if mode_of(self.visible(resolved := self.resolve(path.rstrip("/") or "/", follow=False))):
            raise _error(errno.EEXIST, path)
        self._check_writable(os.path.dirname(resolved), path)
        self._note(resolved, _LINK if link else _MADE_OR_REMOVED)
        return self.for_writing(resolved, follow=False)

    def _check_writable(self, resolved: str, path: str) -> None:
        """A script may try a folder, and go elsewhere if it is refused."""
        seen = self.visible(resolved)
        if not is_special(seen) and mode_of(seen) and not posix.access(seen, os.W_OK, dir_fd=REDIRECTED):
            raise _error(errno.EROFS if posix.statvfs(seen).f_flag & os.ST_RDONLY else errno.EACCES, path)

    def _is_direct(self, resolved: str) -> bool:
        """Whether it can be changed where it is."""
        if self.is_writable(resolved) or is_special(resolved):
            return True
        path = resolved
        while self._cache_of(path):
            if mode_of(self._marker("added", path)):
                return True
            path = os.path.dirname(path)
        return False

    def _cache_of(self, resolved: str) -> str | None:
        return max((each for each in self._caches if resolved.startswith(f"{each}/")), key=len, default=None)

    def _add_to_cache(self, resolved: str) -> bool:
        """Whether this is a new entry of a cache, which is then the trial's own. Its folder may hold other things."""
        parent = os.path.dirname(resolved)
        if not (cache := self._cache_of(resolved)) or mode_of(resolved) or self.visible(resolved) != resolved:
            return False
        if self.visible(parent) != parent:
            return False
        pattern, entry = self._caches[cache], resolved[len(cache) + 1 :].partition("/")[0]
        if not (re.fullmatch(pattern, entry) or (parent == cache and re.fullmatch(pattern, NEW_ENTRY))):
            return False
        _open(self._marker("added", resolved), "wb").close()
        return True

    def _copy(self, resolved: str, *, keep: bool) -> None:
        """Copy a file atomically, since two ranks or workers may come to it at once."""
        partial = f"{self._root(resolved)}-{os.getpid()}-{threading.get_ident()}"
        try:
            _duplicate(resolved, partial, keep=keep)
            with _times_kept(os.path.dirname(self.copy_of(resolved))), suppress(FileExistsError):
                posix.link(partial, self.copy_of(resolved), follow_symlinks=False)
        finally:
            with suppress(FileNotFoundError):
                posix.remove(partial)

    def _copy_folder(self, resolved: str) -> None:
        """Only the folder itself, with its times."""
        if not mode_of(copy := self.copy_of(resolved)):
            self._copy_folder(os.path.dirname(resolved))
            with _times_kept(os.path.dirname(copy)), suppress(FileExistsError):
                posix.mkdir(copy)
                _copy_times(posix.lstat(resolved), copy)
        self._note(resolved, _CHANGED_WITHIN)

    def _existing(self, path: str) -> tuple[str, int]:
        resolved = self.resolve(path.rstrip("/") or "/", follow=False)
        if not (mode := mode_of(self.visible(resolved))):
            raise _error(errno.ENOENT, path)
        if is_special(resolved):
            raise _error(errno.EACCES, path)
        self._check_writable(os.path.dirname(resolved), path)
        return resolved, mode

    def _forget(self, resolved: str, mode: int) -> None:
        """The trial has removed it, so an original is hidden from now on."""
        if self._is_direct(resolved):
            with suppress(FileNotFoundError):
                posix.remove(self._marker("added", resolved))
            return
        self._copy_folder(os.path.dirname(resolved))
        self._note(resolved, _LINK if stat.S_ISLNK(mode) else _MADE_OR_REMOVED)
        if mode_of(resolved):
            _open(self._marker("removed", resolved), "wb").close()
        posix.utime(os.path.dirname(self.copy_of(resolved)))

    def entries(self, resolved: str) -> list[os.DirEntry[str]]:
        """What is in a folder."""
        with posix.scandir(self.visible(resolved)) as listed:
            found = list(listed)
        if not self.is_merged(resolved):
            return found
        with posix.scandir(self.copy_of(resolved)) as listed:
            return [each for each in found if self.visible(each.path) == each.path] + [
                each for each in listed if self.visible(self.original_of(each.path)) == each.path
            ]

    def remove(self, path: str, *, folder: bool = False) -> None:
        resolved, mode = self._existing(path)
        if stat.S_ISDIR(mode) != folder:
            raise _error(errno.ENOTDIR if folder else errno.EISDIR, path)
        if folder and self.entries(resolved):
            raise _error(errno.ENOTEMPTY, path)
        with suppress(FileNotFoundError):
            (posix.rmdir if folder else posix.remove)(resolved if self._is_direct(resolved) else self.copy_of(resolved))
        self._forget(resolved, mode)

    def rename(self, old: str, new: str) -> None:
        (source, mode), target = self._existing(old), self.resolve(new.rstrip("/") or "/", follow=False)
        if source == target:
            return
        if is_special(target) or target.startswith(f"{source}/"):
            raise _error(errno.EINVAL, new)
        if (replaced := mode_of(self.visible(target))) and stat.S_ISDIR(replaced) != stat.S_ISDIR(mode):
            raise _error(errno.ENOTDIR if stat.S_ISDIR(mode) else errno.EISDIR, new)
        if stat.S_ISDIR(mode):
            return self._rename_folder(source, target)
        if stat.S_ISLNK(mode) or stat.S_ISLNK(replaced):
            self._note(target, _LINK)
        there = self.for_writing(target, keep=False, follow=False)
        here = self.for_writing(source, follow=False)
        if not (self._is_direct(here) and self._is_direct(there)):  # A pipe of the user's.
            raise _error(errno.EACCES, old)
        try:
            posix.rename(here, there)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _duplicate(here, partial := f"{there}.{os.getpid()}.partial")
            posix.rename(partial, there)
            posix.remove(here)
        self._forget(source, mode)

    def _rename_folder(self, source: str, target: str) -> None:
        if mode_of(self.visible(target)):
            self.remove(target, folder=True)
        times, there = posix.lstat(self.visible(source)), self.for_making(target)
        # Whole where no original is concerned, so that a process within it stays there.
        is_new = there != target and not (mode_of(source) or mode_of(target))
        if is_new or (self._is_direct(source) and there == target):
            with suppress(OSError):  # Between two file systems, it goes entry by entry too.
                posix.rename(self.visible(source), there)
                return self._forget(source, times.st_mode)
        posix.mkdir(there)
        for entry in self.entries(source):
            self.rename(f"{source}/{entry.name}", f"{target}/{entry.name}")
        _copy_times(times, there)
        self.remove(source, folder=True)

    def link(self, old: str, new: str, *, follow: bool) -> None:
        """Make a hard link to a file's copy, since a write to the new name would otherwise reach the original."""
        here = self.for_writing(old, follow=follow, makes=False)
        there = self.for_making(new, link=stat.S_ISLNK(mode_of(here)))
        try:
            posix.link(here, there, follow_symlinks=False)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            _duplicate(here, there)


def _duplicate(source: str, target: str, *, keep: bool = True) -> None:
    facts = posix.lstat(source)
    if stat.S_ISLNK(facts.st_mode):
        posix.symlink(posix.readlink(source), target)
    else:
        with _open(target, "wb") as file, _open(source if keep else os.devnull, "rb") as original:
            shutil.copyfileobj(original, file, 1 << 20)
        posix.chmod(target, stat.S_IMODE(facts.st_mode))
    _copy_times(facts, target)


def _copy_times(facts: Any, path: str) -> None:
    posix.utime(path, ns=(facts.st_atime_ns, facts.st_mtime_ns), follow_symlinks=False)


@contextmanager
def _times_kept(folder: str) -> Iterator[None]:
    """Making a copy is no change to its folder. Scripts find their newest checkpoint by its time."""
    facts = posix.lstat(folder)
    yield
    _copy_times(facts, folder)
