"""Linux's system calls that name a file, on x86-64 and on Arm."""

import platform
from typing import NamedTuple

AT_FDCWD = -100
AT_SYMLINK_NOFOLLOW, AT_REMOVEDIR, AT_SYMLINK_FOLLOW, AT_EMPTY_PATH = 0x100, 0x200, 0x400, 0x1000


class Syscall(NamedTuple):
    number: int
    does: str
    arguments: list[str]
    """
    A `path` is relative to the `dir` before it, and the last part of a `link` is not followed. A `file` is an open one.
    The kernel reads an `in` and fills an `out`, whose size follows the colon or is the next argument. Of the rest,
    `flags` are those named `AT_`, and `text` is a string.
    """

    names: list[int]
    """Which arguments name a file."""


# Its name, its numbers on x86-64 and on Arm, what it does, and its arguments.
_TABLE = """
open              2    -    open     path int int
openat            257  56   open     dir path int int
creat             85   -    open     path int
stat              4    -    stat     path out:144
lstat             6    -    stat     link out:144
newfstatat        262  79   stat     dir path out:STAT flags
statx             332  291  stat     dir path flags int out:256
statfs            137  43   read     path out:120
access            21   -    read     path int
faccessat         269  48   read     dir path int
faccessat2        439  439  read     dir path int flags
readlink          89   -    read     link out int
readlinkat        267  78   read     dir link out int
getxattr          191  8    read     path text out int
lgetxattr         192  9    read     link text out int
listxattr         194  11   read     path out int
llistxattr        195  12   read     link out int
chdir             80   49   enter    path
fchdir            81   50   enter    file
execve            59   221  start    path int int
inotify_add_watch 254  27   enter    int path
getcwd            79   17   getcwd   out int
getdents64        217  61   list     file out int
truncate          76   45   change   path int
chmod             90   -    change   path int
fchmod            91   52   change   file int
fchmodat          268  53   change   dir path int
chown             92   -    change   path int int
fchown            93   55   change   file int int
lchown            94   -    change   link int int
fchownat          260  54   change   dir path int int flags
utime             132  -    change   path in:16
utimes            235  -    change   path in:32
futimesat         261  -    change   dir path in:32
utimensat         280  88   change   dir path in:32 flags
setxattr          188  5    change   path text in int int
lsetxattr         189  6    change   link text in int int
fsetxattr         190  7    change   file text in int int
removexattr       197  14   change   path text
lremovexattr      198  15   change   link text
fremovexattr      199  16   change   file text
mkdir             83   -    make     link int
mkdirat           258  34   make     dir link int
mknod             133  -    make     link int int
mknodat           259  33   make     dir link int int
symlink           88   -    make     text link
symlinkat         266  36   make     text dir link
link              86   -    link     link link
linkat            265  37   link     dir link dir link flags
rename            82   -    rename   link link
renameat          264  38   rename   dir link dir link
renameat2         316  276  rename   dir link dir link int
unlink            87   -    remove   link
unlinkat          263  35   remove   dir link flags
rmdir             84   -    rmdir    link
"""

TOO_NEW = (437, 452, 463, 464, 465, 466, 468, 469)
"""`openat2`, `fchmodat2` and the newest calls on attributes. Told that Linux lacks them, a program uses the above."""

_ARM = platform.machine() == "aarch64"
IS_KNOWN = _ARM or platform.machine() == "x86_64"
ARCHITECTURE, SECCOMP, PTRACE, STATX = (0xC00000B7, 277, 117, 291) if _ARM else (0xC000003E, 317, 101, 332)
READ_MEMORY, WRITE_MEMORY = (270, 271) if _ARM else (310, 311)
# Where ptrace lists the stack pointer and the first arguments among the registers.
STACK_REGISTER, ARGUMENT_REGISTERS = (31, (0, 1, 2)) if _ARM else (19, (14, 13, 12))

_NAMES = ("path", "link", "file")
BY_NUMBER = {
    int(row[1 + _ARM]): Syscall(
        int(row[1 + _ARM]), row[3], row[4:], [i for i, kind in enumerate(row[4:]) if kind in _NAMES]
    )
    for row in map(str.split, _TABLE.replace("STAT", "128" if _ARM else "144").strip().splitlines())
    if row[1 + _ARM] != "-"
}
