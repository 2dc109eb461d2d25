"""Python's file functions, redirected to the copies within the trial's own process.

Reads always are, since asking the supervisor would slow a loader. Writes are only where there can be no supervisor.
"""

import builtins
import errno
import functools
import io
import os
import posix
import shutil
from collections.abc import Callable, Iterator
from importlib import _bootstrap_external
from stat import S_ISLNK
from typing import Any

from profiler_kit.runtime.sandbox.copies import REDIRECTED, WRITING, Copies

Function = Callable[..., Any]

_open = io.open


class Redirect:
    def __init__(self, files: Copies, *, supervised: bool) -> None:
        self.files, self._supervised = files, supervised

    def getcwd(self) -> str:
        real = posix.readlink("/proc/self/cwd", dir_fd=REDIRECTED) if self._supervised else posix.getcwd()
        return self.files.original_of(real)

    def absolute(self, path: Any, dir_fd: int | None = None) -> str:
        if not (path := os.fsdecode(path)):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if path[0] != "/":
            start = self.getcwd() if dir_fd is None else posix.readlink(f"/proc/self/fd/{dir_fd}", dir_fd=REDIRECTED)
            path = f"{start}/{path}"
        return self.files.original_of(path)

    def untouched(self, path: Any) -> str | None:
        """An absolute path, by the quickest way that there is, for the reads of a loader."""
        path = path.__fspath__() if hasattr(path, "__fspath__") else path
        if self._supervised and type(path) is str and self.files.is_untouched(path):
            return path if path[0] == "/" else f"/proc/self/cwd/{path}"
        return None

    def open(self, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
        if self._supervised and flags & (WRITING | os.O_DIRECTORY):
            return posix.open(path, flags, mode, dir_fd=dir_fd)
        try:
            if dir_fd is None and (untouched := self.untouched(path)):
                try:
                    return posix.open(untouched, flags | os.O_NOFOLLOW, mode, dir_fd=REDIRECTED)
                except OSError as error:
                    if error.errno != errno.ELOOP:
                        raise
            return posix.open(
                self.files.for_opening(self.absolute(path, dir_fd), flags), flags, mode, dir_fd=REDIRECTED
            )
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def open_file(self, file: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) < 7 and kwargs.get("opener") is None and not isinstance(file, int):
            kwargs["opener"] = lambda path, flags: self.open(path, flags, 0o666)  # So the file keeps its name.
        return _open(file, *args, **kwargs)

    def stat(self, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
        if isinstance(path, int):
            return posix.stat(path)
        try:
            if dir_fd is None and (untouched := self.untouched(path)):
                facts = posix.lstat(untouched, dir_fd=REDIRECTED)
                if not (follow_symlinks and S_ISLNK(facts.st_mode)):
                    return facts
            target = self.files.for_reading(self.absolute(path, dir_fd), follow=follow_symlinks)
            # The supervisor knows when a folder was last changed by the trial.
            done = None if self.files.is_merged(target) else REDIRECTED
            return posix.stat(target, dir_fd=done, follow_symlinks=follow_symlinks)
        except OSError as error:
            error.filename = os.fspath(path)
            raise

    def lstat(self, path: Any, *, dir_fd: int | None = None) -> os.stat_result:
        return self.stat(path, dir_fd=dir_fd, follow_symlinks=False)

    def listdir(self, path: Any = None) -> list[Any]:
        if isinstance(path, int):
            return posix.listdir(path)
        names = [entry.name for entry in self.files.entries(self.files.resolve(self.absolute(path or ".")))]
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def scandir(self, path: Any = None) -> Any:
        path = "." if path is None else path
        if isinstance(path, int):
            return posix.scandir(path)
        absolute = self.absolute(path)
        if self.files.for_reading(absolute) != absolute or self.files.is_merged(absolute):
            return _Entries(_CopiedDirEntry(name, os.path.join(path, name)) for name in self.listdir(path))
        return posix.scandir(path)

    def mkdir(self, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        posix.mkdir(self.files.for_making(self.absolute(path, dir_fd)), mode)

    def remove(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.files.remove(self.absolute(path, dir_fd))

    def rmdir(self, path: Any, *, dir_fd: int | None = None) -> None:
        self.files.remove(self.absolute(path, dir_fd), folder=True)

    def rename(self, src: Any, dst: Any, *, src_dir_fd: int | None = None, dst_dir_fd: int | None = None) -> None:
        self.files.rename(self.absolute(src, src_dir_fd), self.absolute(dst, dst_dir_fd))

    def symlink(self, src: Any, dst: Any, target_is_directory: bool = False, *, dir_fd: int | None = None) -> None:
        posix.symlink(src, self.files.for_making(self.absolute(dst, dir_fd), link=True))

    def link(self, src: Any, dst: Any, **_: Any) -> None:
        self.files.link(self.absolute(src), self.absolute(dst), follow=True)

    def _with_path(self, name: str, choose: Function) -> Function:
        original = getattr(posix, name)

        def call(path: Any, *args: Any, **kwargs: Any) -> Any:
            if not isinstance(path, int):
                follow = kwargs.get("follow_symlinks", name != "readlink")
                path = choose(self.absolute(path, kwargs.get("dir_fd")), follow=follow)
            return original(path, *args, **kwargs)

        return call

    def _writers(self) -> dict[str, Function]:
        own = ("listdir", "scandir", "mkdir", "remove", "rmdir", "rename", "symlink", "link")
        functions: dict[str, Function] = {name: getattr(self, name) for name in own}
        for choose, names in (
            (self.files.for_reading, ("chdir", "access", "readlink", "statvfs", "listxattr", "getxattr")),
            (self.files.for_writing, ("chmod", "chown", "utime", "truncate", "setxattr", "removexattr", "mkfifo")),
        ):
            functions |= {name: self._with_path(name, choose) for name in names if hasattr(posix, name)}
        return functions | {"unlink": self.remove, "replace": self.rename}

    def install(self) -> None:
        functions: dict[str, Function] = {name: getattr(self, name) for name in ("open", "stat", "lstat", "getcwd")}
        if not self._supervised:
            functions |= self._writers()
            # A folder's descriptor shows either the originals or the copies, so shutil must go by paths.
            shutil._use_fd_functions = False  # type: ignore[attr-defined]
            shutil._rmtree_impl = shutil._rmtree_unsafe  # type: ignore[attr-defined]
        for name, function in functions.items():
            original, replacement = getattr(os, name), _like(getattr(os, name), function, "os")
            setattr(os, name, replacement)
            for supported in (os.supports_follow_symlinks, os.supports_dir_fd, os.supports_fd):
                if original in supported:
                    supported.add(replacement)
        if self._supervised:  # An import looks at each file several times, which for torch is half a second of asking.
            _bootstrap_external._path_stat = os.stat  # type: ignore[attr-defined]
        builtins.open = io.open = _like(_open, self.open_file, "io")


class _RedirectedFunction(functools.partial[Any]):
    """Like a built-in function, it is pickled by name, and does not become a method where a class holds it."""

    def __reduce__(self) -> Any:
        return vars(self)["__name__"]

    def __get__(self, *_: object) -> "_RedirectedFunction":
        return self


def _like(original: Function, function: Function, module: str) -> Any:
    ours = functools.update_wrapper(_RedirectedFunction(function), original)
    ours.__module__ = module
    return ours


class _CopiedDirEntry(os.PathLike[Any]):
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
    def __init__(self, entries: Iterator[_CopiedDirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> "_Entries":
        return self

    def __next__(self) -> _CopiedDirEntry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *_: object) -> None:
        pass

    __exit__ = close
