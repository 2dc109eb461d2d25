"""Make Python's file functions write to copies in a scratch folder, and read those back.

A path's copy is the same path under `copies/`. A file in `removed/` hides an original. All of this state is on disk,
so a trial's ranks and loader workers share it.
"""

import builtins
import errno
import functools
import hashlib
import io
import mmap
import os
import posix
import shutil
import stat
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Self

Function = Callable[..., Any]

TABLE_BYTES = 1 << 16
_ANY = TABLE_BYTES
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND
_DIRECT = ("/dev/", "/proc/", "/sys/")
_open = io.open


class Redirect:
    def __init__(self, folder: str, writable: list[str]) -> None:
        """`writable` are the folders in which a write needs no redirecting."""
        self._copies, self._removed = f"{folder}/copies", f"{folder}/removed"
        self._writable = (*_DIRECT, f"{folder}/", *(f"{each}/" for each in writable))
        for each in (self._copies, self._removed):
            os.makedirs(each, exist_ok=True)
        # Most reads are of the dataset, and must not get slower. This table says which names were never written.
        with _open(f"{folder}/names", "a+b") as file:
            file.truncate(TABLE_BYTES + 1)
            self._written = mmap.mmap(file.fileno(), TABLE_BYTES + 1)

    def _slot(self, path: str) -> int:
        return zlib.crc32(path[path.rfind("/") + 1 :].encode(errors="replace")) % TABLE_BYTES

    def _note(self, path: str) -> None:
        self._written[self._slot(path)] = self._written[_ANY] = 1

    def _note_everything(self) -> None:
        """Through a new link, or from a new folder, any name may lead to a copy."""
        self._written[:] = b"\1" * (TABLE_BYTES + 1)

    def _marker(self, path: str) -> str:
        return f"{self._removed}/{hashlib.sha256(os.fsencode(path)).hexdigest()}"

    def _visible(self, path: str) -> str:
        """What stands at a resolved path. A folder that has both is its original."""
        copy = self._copies + path
        if not self._written[self._slot(path)]:
            return path
        if _mode(self._marker(path)):
            return copy
        mode = _mode(copy)
        return copy if mode and not (stat.S_ISDIR(mode) and _mode(path)) else path

    def resolve(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> str:
        """Absolute, with links followed as the trial sees them."""
        path = os.fsdecode(path)
        if not path.startswith("/"):
            start = posix.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}")
            path = f"{start}/{path}"
        path = path.removeprefix(self._copies)
        if path.startswith(_DIRECT):
            return path
        done, rest, links = "", [part for part in path.split("/") if part not in ("", ".")], 0
        while rest:
            part = rest.pop(0)
            done = done.rpartition("/")[0] if part == ".." else f"{done}/{part}"
            if part != ".." and (rest or follow) and links < 40 and stat.S_ISLNK(_mode(seen := self._visible(done))):
                target, links = posix.readlink(seen), links + 1
                done = "" if target.startswith("/") else done.rpartition("/")[0]
                rest[:0] = [part for part in target.split("/") if part not in ("", ".")]
        return done or "/"

    def for_reading(self, path: Any, dir_fd: int | None = None, *, follow: bool = True) -> Any:
        if not isinstance(path, str | bytes | os.PathLike) or not (text := os.fsdecode(path)):
            return path
        may_be_a_copy = self._written[self._slot(text)] or text.endswith(("/", ".")) or "../" in text
        if not (may_be_a_copy or (follow and self._written[_ANY] and stat.S_ISLNK(_mode(text)))):
            return path
        resolved = self.resolve(text, dir_fd, follow=follow)
        return path if resolved.startswith(_DIRECT) else self._visible(resolved)

    def for_writing(self, path: Any, dir_fd: int | None = None, *, keep: bool = True, follow: bool = True) -> Any:
        """Where to write instead. With `keep`, a copy starts with the original's content."""
        if not isinstance(path, str | bytes | os.PathLike) or not os.fspath(path):
            return path
        resolved = self.resolve(path, dir_fd, follow=follow)
        if self._is_direct(resolved):
            return resolved
        parent, copy = os.path.dirname(resolved), self._copies + resolved
        if not stat.S_ISDIR(_mode(self._visible(parent))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        self._make_folders(parent)
        mode = _mode(resolved) if self._visible(resolved) == resolved else 0
        if stat.S_ISDIR(mode):
            self._make_folders(resolved)
        elif stat.S_ISLNK(mode):
            posix.symlink(posix.readlink(resolved), copy)
        elif stat.S_ISREG(mode):
            self._copy(resolved, keep=keep)
        elif mode:
            return resolved  # A pipe or a device holds nothing of the user's.
        self._note(resolved)
        return copy

    def _copy(self, resolved: str, *, keep: bool) -> None:
        """Whole or not at all, since two ranks or workers may come to it at once."""
        partial = f"{self._removed}/copying-{os.getpid()}-{threading.get_ident()}"
        with _open(partial, "wb") as file, _open(resolved if keep else os.devnull, "rb") as original:
            shutil.copyfileobj(original, file)
        posix.chmod(partial, stat.S_IMODE(_mode(resolved)))
        with suppress(FileExistsError):
            posix.link(partial, self._copies + resolved)
        posix.remove(partial)

    def _is_direct(self, resolved: str) -> bool:
        return f"{resolved}/".startswith(self._writable)

    def _make_folders(self, path: str) -> None:
        if not _mode(self._copies + path):
            self._make_folders(os.path.dirname(path))
            with suppress(FileExistsError):
                posix.mkdir(self._copies + path)

    def _existing(self, path: Any, dir_fd: int | None) -> tuple[str, int]:
        resolved = self.resolve(path, dir_fd, follow=False)
        if not (mode := _mode(self._visible(resolved))):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        return resolved, mode

    def _hide(self, resolved: str) -> None:
        self._note(resolved)
        if _mode(resolved):
            _open(self._marker(resolved), "wb").close()

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if flags & _WRITING:
            target = self.for_writing(path, dir_fd, keep=not flags & os.O_TRUNC)
        else:
            target = self.for_reading(path, dir_fd)
        try:
            return posix.open(target, flags, mode, dir_fd=dir_fd)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 7 and kwargs.get("opener") is None and not isinstance(file, int):
            kwargs["opener"] = lambda path, flags: self.open(path, flags, 0o666)  # So the file keeps its name.
        return _open(file, *args, **kwargs)

    def listdir(self, path: Any = None) -> list[Any]:
        path = "." if path is None else path
        if isinstance(path, int) or not _mode(self._copies + (resolved := self.resolve(path))):
            return posix.listdir(self.for_reading(path))
        names = posix.listdir(self._visible(resolved)) + posix.listdir(self._copies + resolved)
        paths = ((name, f"{resolved.rstrip('/')}/{name}") for name in dict.fromkeys(names))
        found = [name for name, each in paths if self._visible(each) == each or _mode(self._copies + each)]
        return list(map(os.fsencode, found)) if isinstance(path, bytes) else found

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        if isinstance(path, int):
            return posix.scandir(path)
        if (
            _mode(self._copies + (resolved := self.resolve(path)))
            or self._visible(resolved) != resolved
            or not _mode(path)
        ):
            return _Entries(_Entry(name, os.path.join(path, name)) for name in self.listdir(path))
        return posix.scandir(path)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        if _mode(self._visible(self.resolve(path, dir_fd, follow=False))):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        posix.mkdir(self.for_writing(path, dir_fd, follow=False), mode)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        resolved, mode = self._existing(path, dir_fd)
        if self._is_direct(resolved):
            return posix.remove(resolved)
        if stat.S_ISDIR(mode):
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
        self._make_folders(os.path.dirname(resolved))
        self._hide(resolved)
        with suppress(FileNotFoundError):
            posix.remove(self._copies + resolved)

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        resolved, _ = self._existing(path, dir_fd)
        if self._is_direct(resolved):
            return posix.rmdir(resolved)
        if self.listdir(resolved):
            raise OSError(errno.ENOTEMPTY, os.strerror(errno.ENOTEMPTY), os.fspath(path))
        self._make_folders(resolved)
        self._hide(resolved)
        posix.rmdir(self._copies + resolved)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        (source, mode), target = self._existing(src, src_dir_fd), self.resolve(dst, dst_dir_fd, follow=False)
        if source == target:
            return
        if self._is_direct(source) and self._is_direct(target):
            try:
                return posix.rename(source, target)
            except OSError as error:
                if error.errno != errno.EXDEV:  # An overlay cannot rename a folder that it did not make.
                    raise
        if stat.S_ISDIR(mode):
            if _mode(self._visible(target)):
                self.rmdir(target)
            self.mkdir(target)
            for name in self.listdir(source):
                self.rename(f"{source}/{name}", f"{target}/{name}")
            return self.rmdir(source)
        if stat.S_ISLNK(mode):
            self._note_everything()
        old, new = self.for_writing(source, follow=False), self.for_writing(target, keep=False, follow=False)
        try:
            posix.rename(old, new)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            shutil.copy2(old, new, follow_symlinks=False)
            posix.remove(old)
        if not self._is_direct(source):
            self._hide(source)

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        self._note_everything()
        posix.symlink(src, self.for_writing(dst, dir_fd, follow=False))

    def link(self, src: Any, dst: Any, **_: Any) -> None:
        """To a copy, or a write to the new name would reach the original."""
        posix.link(self.for_writing(src), self.for_writing(dst, follow=False))

    def chdir(self, path: Any) -> None:
        posix.chdir(self.for_reading(path))
        if posix.getcwd().startswith(self._copies):
            self._note_everything()

    def getcwd(self) -> str:
        return posix.getcwd().removeprefix(self._copies)

    def _with_path(self, name: str, choose: Function) -> Function:
        original = getattr(posix, name)

        def call(path: Any = None, *args: Any, **kwargs: Any) -> Any:
            follow = kwargs.get("follow_symlinks", name not in ("lstat", "readlink"))
            return original(choose(path, kwargs.get("dir_fd"), follow=follow), *args, **kwargs)

        return call

    def install(self) -> None:
        own = ("open", "listdir", "scandir", "mkdir", "remove", "rmdir", "rename", "symlink", "link", "chdir", "getcwd")
        functions: dict[str, Function] = {name: getattr(self, name) for name in own}
        functions |= {"unlink": self.remove, "replace": self.rename}
        for choose, names in (
            (self.for_reading, ("stat", "lstat", "access", "readlink", "statvfs", "listxattr", "getxattr")),
            (self.for_writing, ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo")),
        ):
            functions |= {name: self._with_path(name, choose) for name in names if hasattr(posix, name)}
        for name, function in functions.items():
            original, ours = getattr(os, name), _like(getattr(os, name), function, "os")
            setattr(os, name, ours)
            if original in os.supports_follow_symlinks:
                os.supports_follow_symlinks.add(ours)
        builtins.open = io.open = _like(_open, self.open_file, "io")
        # A folder's descriptor shows either the originals or the copies, so shutil must go by paths.
        shutil._use_fd_functions = False  # type: ignore[attr-defined]
        shutil._rmtree_impl = shutil._rmtree_unsafe  # type: ignore[attr-defined]


class _StandIn(functools.partial[Any]):
    """Like a built-in function, it is pickled by name, and does not become a method where a class holds it."""

    def __reduce__(self) -> Any:
        return vars(self)["__name__"]

    def __get__(self, *_: object) -> Self:
        return self


def _like(original: Function, function: Function, module: str) -> Any:
    ours = functools.update_wrapper(_StandIn(function), original)
    ours.__module__ = module
    return ours


def _mode(path: Any) -> int:
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


class _Entry(os.PathLike[Any]):
    """What `os.scandir` gives, for a folder that has copies."""

    def __init__(self, name: Any, path: Any) -> None:
        self.name, self.path = name, path

    def __fspath__(self) -> Any:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return os.lstat(self.path).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False


class _Entries:
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        pass

    __exit__ = close
