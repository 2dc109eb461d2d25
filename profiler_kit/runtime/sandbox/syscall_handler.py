"""Handle each system call that names a file: let it through, or carry it out on the copies."""

import ctypes
import errno
import os
import re
import stat
import struct
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from profiler_kit.core.launch_env import HOOKS_FOLDER
from profiler_kit.runtime.sandbox import kernel, syscalls
from profiler_kit.runtime.sandbox.caller import Caller
from profiler_kit.runtime.sandbox.copies import WRITING, Copies, is_special, mode_of
from profiler_kit.runtime.sandbox.syscalls import AT_FDCWD, Syscall

_OWN_FILE = re.compile(r"(?:/proc/(?:self|thread-self)|/dev)/fd/(\d+)(/.*)?|/proc/self/cwd(/.*)?")
_RENAME_NOREPLACE = 1
_MOST_BYTES = 1 << 16
_HOOKS = os.fsencode(HOOKS_FOLDER)


class Opened(NamedTuple):
    """The call gives this file."""

    descriptor: int
    close_on_exec: bool


class Retry(NamedTuple):
    """Only the caller itself can do this, so it takes the call again with another argument."""

    place: int
    value: str | list[bytes | int]


Answer = int | Opened | Retry | None
"""None lets the call go through, where Landlock still refuses a write. An OSError is the call's error."""


class PathArgument(NamedTuple):
    """A file that a call names."""

    path: str
    """As the trial sees it."""

    real: str
    """Where the call would go by itself."""

    follow: bool
    place: int
    """Which argument it is."""


class SyscallHandler:
    def __init__(self, files: Copies) -> None:
        self._files, self.has_redirected_a_read = files, False
        self._settings = b""
        self._listings: dict[tuple[int, int], tuple[str, list[bytes]]] = {}
        """For a thread's open folder: where it is, and the entries that have not been read yet."""

    def names(self, syscall: Syscall, caller: Caller) -> list[PathArgument]:
        return [self._name(syscall, caller, index) for index in syscall.names]

    def answer(self, syscall: Syscall, caller: Caller, names: list[PathArgument]) -> Answer:
        if [name for name in names if name.real[:1] != "/"]:  # A pipe or a socket, or no name at all.
            return None
        method: Callable[..., Answer] = getattr(self, f"_{syscall.does}")
        return method(syscall, caller, *names)

    def _name(self, syscall: Syscall, caller: Caller, index: int) -> PathArgument:
        kinds, values = syscall.arguments, caller.arguments
        flags = values[kinds.index("flags")] if "flags" in kinds else 0
        follow = kinds[index] == "path" and not flags & syscalls.AT_SYMLINK_NOFOLLOW
        start = values[index - 1] if index and kinds[index - 1] == "dir" else AT_FDCWD
        if kinds[index] == "file" or not values[index]:
            real = caller.opened(values[index] if kinds[index] == "file" else start)
        elif not (real := os.fsdecode(caller.text(values[index]))):
            real = caller.opened(start) if flags & syscalls.AT_EMPTY_PATH else ""
        elif real[0] != "/":
            real = f"{caller.opened(start).rstrip('/')}/{real}"
        elif (own := _OWN_FILE.fullmatch(real)) and (own[2] or own[3] or syscall.does in ("change", "link")):
            real = caller.opened(int(own[1] or AT_FDCWD)) + (own[2] or own[3] or "")
        return PathArgument(self._files.original_of(real), real, follow, index)

    def _open(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        *given, mode = caller.arguments[name.place + 1 : len(syscall.arguments)]
        flags = ctypes.c_int(given[0]).value if given else os.O_CREAT | os.O_WRONLY | os.O_TRUNC
        self._drop_closed_listings()
        if is_special(name.path):
            return None
        target = self._files.tensor_file(name.path) or self._files.for_opening(name.path, flags)
        if target == name.real and (not flags & WRITING or self._files.is_writable(target)):
            return None
        if flags & os.O_PATH or is_special(target) or stat.S_IFMT(mode_of(target)) in _MAY_BLOCK:
            leads_there = target == name.real or os.path.realpath(name.real) == os.path.realpath(target)
            return None if leads_there or (is_special(target) and mode_of(name.real)) else Retry(name.place, target)
        descriptor = os.open(target, flags, mode & 0o7777)
        # Without its compiled form, Python compiles a module again.
        if not (self.has_redirected_a_read or flags & (WRITING | os.O_DIRECTORY) or target.endswith(".pyc")):
            self.has_redirected_a_read = os.path.realpath(name.real) != os.path.realpath(target)
        return Opened(descriptor, bool(flags & os.O_CLOEXEC))

    def _read(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        target = self._files.for_reading(name.path, follow=name.follow)
        return None if target == name.real or is_special(target) else _carry_out(syscall, caller, name, target)

    def _stat(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        target = self._files.for_reading(name.path, follow=name.follow)
        if not self._files.is_merged(folder := target.rstrip("/") or "/"):
            return None if target == name.real or is_special(target) else _carry_out(syscall, caller, name, target)
        # Python's `import` looks into a folder again only once its time has changed.
        _carry_out(syscall, caller, name, folder)
        changed_at = max(os.stat(each).st_mtime_ns for each in (folder, self._files.copy_of(folder)))
        out = next(value for kind, value in zip(syscall.arguments, caller.arguments, strict=False) if "out" in kind)
        caller.write(
            out + (112 if syscall.number == syscalls.STATX else 88), struct.pack("=qq", *divmod(changed_at, 10**9))
        )
        return 0

    def _enter(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        target = name.real if syscall.arguments == ["file"] else self._files.for_reading(name.path)
        if self._files.original_of(target) != target and os.path.isdir(target):
            self._files.note_entered()
        if target == name.real or is_special(target):
            return None
        os.stat(target)
        return None if os.path.realpath(name.real) == os.path.realpath(target) else Retry(name.place, target)

    def _start(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        """A Python needs the variables that install its guards, even after a shell's `PYTHONPATH=src`."""
        if (moved := self._enter(syscall, caller, name)) or not _is_python(name.real):
            return moved
        given = caller.texts(caller.arguments[2])
        env = dict(each.partition(b"=")[::2] for each in given.values())
        self._settings = env.get(b"PROFKIT_WATCH", self._settings)
        paths = env.get(b"PYTHONPATH", b"").split(b":")
        if not self._settings or (_HOOKS in paths and b"PROFKIT_WATCH" in env):
            return None
        kept = [at for at, each in given.items() if not each.startswith((b"PYTHONPATH=", b"PROFKIT_WATCH="))]
        path = b":".join(dict.fromkeys(filter(None, [_HOOKS, *paths])))
        return Retry(2, [*kept, b"PYTHONPATH=" + path, b"PROFKIT_WATCH=" + self._settings])

    def _getcwd(self, syscall: Syscall, caller: Caller) -> Answer:
        real = caller.opened(AT_FDCWD)
        if (path := self._files.original_of(real)) == real:
            return None
        if len(text := os.fsencode(path) + b"\0") > caller.arguments[1]:
            raise OSError(errno.ERANGE, "")
        caller.write(caller.arguments[0], text)
        return len(text)

    def _list(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        descriptor, address, room = caller.arguments[0] & 0xFFFFFFFF, caller.arguments[1], caller.arguments[2]
        if (key := (caller.thread, descriptor)) not in self._listings:
            # A listing that began before the folder was changed goes on as it began.
            if not self._files.is_merged(name.path) or caller.has_read(descriptor):
                return None
            entries = [_record(".", 1, stat.S_IFDIR), _record("..", 1, stat.S_IFDIR)]
            entries += [_record(each.name, each.inode(), _kind(each)) for each in self._files.entries(name.path)]
            self._listings[key] = name.real, entries[::-1]
        rest, data = self._listings[key][1], bytearray()
        while rest and len(data) + len(rest[-1]) <= room & 0xFFFFFFFF:
            data += rest.pop()
        if not data:
            del self._listings[key]
        caller.write(address, bytes(data))
        return len(data)

    def _drop_closed_listings(self) -> None:
        for (thread, descriptor), (folder, _) in list(self._listings.items()):
            with suppress(OSError):
                if os.readlink(f"/proc/{thread}/fd/{descriptor}") == folder:
                    continue
            del self._listings[thread, descriptor]

    def _change(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        by_descriptor = syscall.arguments[name.place] == "file" or not caller.arguments[name.place]
        if by_descriptor and self._files.is_writable(name.real):
            return None
        target = self._files.for_writing(name.path, follow=name.follow, makes=False)
        if is_special(target) or (stat.S_IFMT(mode_of(target)) in _MAY_BLOCK and not self._files.is_writable(target)):
            return 0  # Landlock does not guard a file's attributes.
        return _carry_out(syscall, caller, name, target)

    def _make(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        target = self._files.for_making(name.path, link="text" in syscall.arguments)
        return None if is_special(target) else _carry_out(syscall, caller, name, target)

    def _link(self, syscall: Syscall, caller: Caller, old: PathArgument, new: PathArgument) -> Answer:
        if is_special(old.path) or is_special(new.path):
            return None
        follow = "flags" in syscall.arguments and caller.arguments[4] & syscalls.AT_SYMLINK_FOLLOW
        self._files.link(old.path, new.path, follow=bool(follow))
        return 0

    def _rename(self, syscall: Syscall, caller: Caller, old: PathArgument, new: PathArgument) -> Answer:
        flags = caller.arguments[4] & 0xFFFFFFFF if syscall.arguments[-1] == "int" else 0
        if flags & ~_RENAME_NOREPLACE:
            raise OSError(errno.EINVAL, "")  # As from a file system that cannot exchange two files.
        if flags and mode_of(self._files.for_reading(new.path, follow=False)):
            raise OSError(errno.EEXIST, "")
        self._files.rename(old.path, new.path)
        return 0

    def _remove(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        if tensor := self._files.tensor_file(name.path):
            os.remove(tensor)
        else:
            is_folder = "flags" in syscall.arguments and caller.arguments[2] & syscalls.AT_REMOVEDIR
            self._files.remove(name.path, folder=bool(is_folder))
        return 0

    def _rmdir(self, syscall: Syscall, caller: Caller, name: PathArgument) -> Answer:
        self._files.remove(name.path, folder=True)
        return 0


_MAY_BLOCK = (stat.S_IFIFO, stat.S_IFCHR, stat.S_IFBLK, stat.S_IFSOCK)


def _carry_out(syscall: Syscall, caller: Caller, name: PathArgument, target: str) -> int:
    """The same call, made by the supervisor on another file."""
    values, arguments, filled = caller.arguments, list[Any](), []
    with ExitStack() as opened:
        for index, argument in enumerate(syscall.arguments):
            kind, _, given_size = argument.partition(":")
            value: Any = ctypes.c_long(values[index]).value
            if kind == "file":
                opened.callback(os.close, value := os.open(target, os.O_RDONLY))
            elif kind == "dir":
                value = AT_FDCWD
            elif index == name.place:
                value = os.fsencode(target)
            elif kind == "text":
                value = caller.text(value)
            elif kind in ("in", "out") and value:
                if not given_size:
                    values[index + 1] = min(values[index + 1], _MOST_BYTES)
                size = int(given_size or values[index + 1])
                value = caller.read(value, size) if kind == "in" else ctypes.create_string_buffer(size)
                if kind == "out":
                    filled.append((values[index], value, bool(given_size)))
            arguments.append(value)
        result = kernel.call(syscall.number, *arguments)
    for address, buffer, whole in filled:
        caller.write(address, buffer.raw if whole else buffer.raw[:result])
    return result


def _is_python(program: str) -> bool:
    if os.path.basename(program).startswith("python"):
        return os.path.isfile(program)
    with suppress(OSError), open(os.open(program, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return bool(re.match(rb"#!.*python", file.read(256)))
    return False


def _kind(entry: os.DirEntry[str]) -> int:
    """0 leaves it to the caller to ask."""
    return stat.S_IFLNK if entry.is_symlink() else stat.S_IFDIR if entry.is_dir() else stat.S_IFREG * entry.is_file()


def _record(name: str, inode: int, kind: int) -> bytes:
    """A `linux_dirent64`."""
    size = (19 + len(text := os.fsencode(name)) + 8) // 8 * 8
    return struct.pack("=QqHB", inode, 0, size, kind >> 12) + text.ljust(size - 19, b"\0")
