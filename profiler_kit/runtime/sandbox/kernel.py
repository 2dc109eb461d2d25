"""Linux's means: Landlock, which a Docker container may use, and an overlay, which it may not."""

import ctypes
import os
import re
import struct
import sys
from contextlib import suppress
from pathlib import Path

_libc = ctypes.CDLL(None, use_errno=True)

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_WRITE_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 13, 1 << 14
_REMOVE_AND_MAKE = 0x1FF0
_PR_SET_NO_NEW_PRIVS = 38
_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE = 1 << 14, 1 << 18


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def _call(number: int, *arguments: object) -> int:
    return int(_libc.syscall(*(ctypes.c_long(x) if isinstance(x, int) else x for x in (number, *arguments))))


def landlock_version() -> int:
    """0 where there is none."""
    return max(0, _call(_CREATE_RULESET, None, 0, 1)) if sys.platform == "linux" else 0


def allow_writes_only_in(places: list[str]) -> None:
    """For this process and all that it starts, for good."""
    version = landlock_version()
    to_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    rights = to_files | _REMOVE_AND_MAKE | (_REFER if version >= 2 else 0)
    ruleset = _checked(_call(_CREATE_RULESET, struct.pack("=Q", rights), 8, 0))
    for place in filter(os.path.exists, places):
        descriptor = os.open(place, os.O_PATH)
        rule = struct.pack("=Qi", rights if os.path.isdir(place) else to_files, descriptor)
        _checked(_call(_ADD_RULE, ruleset, 1, rule, 0))
        os.close(descriptor)
    _checked(_libc.prctl(_PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    _checked(_call(_RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def overlay(folders: list[str], scratch: Path) -> list[str]:
    """From now on, writes to these folders go to `scratch`. Gives those for which that worked."""
    try:
        _own_mounts()
    except OSError:
        return []
    table = Path("/proc/self/mountinfo").read_bytes().splitlines()
    mounts = [os.fsdecode(re.sub(rb"\\(\d{3})", lambda x: bytes([int(x[1], 8)]), row.split()[4])) for row in table]
    covered: list[str] = []
    for number, folder in enumerate(sorted(set(folders))):
        # An overlay would hide what is mounted below it, such as the data.
        below = [path for path in (*mounts, str(scratch)) if path != folder and Path(path).is_relative_to(folder)]
        if below or any(Path(folder).is_relative_to(other) for other in covered):
            continue
        (upper := scratch / f"overlay{number}").mkdir()
        (work := scratch / f"work{number}").mkdir()
        # By descriptor, because the options cannot hold a comma or a colon.
        layers = {name: os.open(it, os.O_PATH) for name, it in (("lower", folder), ("upper", upper), ("work", work))}
        options = ",".join(f"{name}dir=/proc/self/fd/{descriptor}" for name, descriptor in layers.items())
        with suppress(OSError):
            _checked(_libc.mount(b"overlay", os.fsencode(folder), b"overlay", 0, f"{options},userxattr".encode()))
            covered.append(folder)
        for descriptor in layers.values():
            os.close(descriptor)
    return covered


def _own_mounts() -> None:
    if sys.platform != "linux":
        raise OSError
    user, group = os.geteuid(), os.getegid()
    # In a user namespace root could no longer read other users' files, as the real run can.
    _checked(_libc.unshare(_CLONE_NEWNS | (_CLONE_NEWUSER if user else 0)))
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    _checked(_libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None))
