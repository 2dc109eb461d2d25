"""Call Landlock and seccomp, which any Linux process may use, in a container too."""

import ctypes
import errno
import os
import struct
import sys

from profiler_kit.runtime.sandbox import syscalls
from profiler_kit.runtime.sandbox.copies import REDIRECTED, WRITING

_libc = ctypes.CDLL(None, use_errno=True)
_syscall, _UNUSED = _libc.syscall, (0,) * 6
_syscall.argtypes, _syscall.restype = [ctypes.c_void_p] * 7, ctypes.c_long

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0
_PR_SET_NO_NEW_PRIVS = 38

_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE = 1 << 2, 1 << 3, 1 << 5
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY, _FAIL = 0x7FFF0000, 0x7FC00000, 0x50000
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16


def call(number: int, *arguments: object) -> int:
    """Make a system call. Numbers and buffers are passed as whole registers."""
    result: int = _syscall(number, *arguments, *_UNUSED[len(arguments) :])
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def landlock_version() -> int:
    """Landlock's ABI version, or 0 where the kernel has none."""
    try:
        return call(_CREATE_RULESET, None, 0, 1) if sys.platform == "linux" else 0
    except OSError:
        return 0


def _give_up_new_privileges() -> None:
    _libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def allow_writes_only_in(folders: list[str], devices: list[str]) -> None:
    """Confine the writes of this process and its children, for good. In `devices` nothing can be made or removed."""
    version = landlock_version()
    to_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    rights = to_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    for place in filter(os.path.exists, folders + devices):
        descriptor = os.open(place, os.O_PATH)
        try:
            call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights if place in folders else to_files, descriptor), 0)
        except OSError as error:
            if error.errno != errno.EBADFD:  # A pipe, which Landlock leaves alone.
                raise
        os.close(descriptor)
    _give_up_new_privileges()
    call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def ask_before_file_calls(*, before_reads: bool) -> int:
    """Install a seccomp filter for this process and its children, and return the descriptor of its notifications."""
    code = b"".join(struct.pack("=HBBI", *each) for each in _filter(before_reads))
    program = struct.pack("@HP", len(code) // 8, ctypes.addressof(_kept := ctypes.create_string_buffer(code)))
    _give_up_new_privileges()
    # Without the first flag, Linux before 5.16 slows a filtered process's arithmetic.
    flags = _SPEC_ALLOW | _NEW_LISTENER
    try:
        return call(syscalls.SECCOMP, _SET_MODE_FILTER, flags | _WAIT_KILLABLE, program)
    except OSError:  # That flag came with Linux 5.19.
        return call(syscalls.SECCOMP, _SET_MODE_FILTER, flags, program)


def _filter(before_reads: bool) -> list[tuple[int, int, int, int]]:
    """In BPF. A test is followed by how many instructions to skip if it holds, and if it does not."""
    allow = (_RETURN, 0, 0, _ALLOW)
    code = [(_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, syscalls.ARCHITECTURE), allow, (_LOAD, 0, 0, _NUMBER)]
    for number in syscalls.TOO_NEW:
        code += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, syscall in syscalls.BY_NUMBER.items():
        body = []
        if syscall.does in ("open", "stat", "read") and syscall.arguments[0] == "dir":
            body += [(_LOAD, 0, 0, _ARGUMENTS), (_IF_EQUAL, 0, 1, REDIRECTED or 0), allow]
        if syscall.does == "open" and not before_reads and syscall.arguments.count("int") == 2:
            flags = _ARGUMENTS + 8 * syscall.arguments.index("int")
            body += [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 1, 0, WRITING | os.O_DIRECTORY), allow]
        if syscall.does == "stat" and "flags" in syscall.arguments:  # As `fstat`, it names no path.
            flags = _ARGUMENTS + 8 * syscall.arguments.index("flags")
            body += [(_LOAD, 0, 0, flags), (_IF_ANY_BIT, 0, 1, syscalls.AT_EMPTY_PATH), allow]
        code += [(_IF_EQUAL, 0, len(body) + 1, number), *body, (_RETURN, 0, 0, _NOTIFY)]
    return [*code, allow]
