"""The list of what a trial was kept from writing. It is a file, so that each of the trial's processes can add to it."""

import re
from contextlib import suppress

MOST_NAMES = 100

_noted: set[str] = set()


def note(folder: str, action: str, address: str) -> None:
    """Logins and queries are left out of the address, since they may hold credentials."""
    address = re.sub(r"^(\w+://)?[^/]*@", r"\1", re.split(r"[?#;]", address)[0])
    name = "".join(filter(str.isprintable, f"{action} {address}".strip()))[:200]
    if name not in _noted and len(_noted) < MOST_NAMES:
        _noted.add(name)
        with open(f"{folder}/uploads", "a", encoding="utf-8") as file:
            file.write(f"{name}\n")


def read(folder: str) -> list[str]:
    with suppress(OSError), open(f"{folder}/uploads", encoding="utf-8", errors="replace") as file:
        return list(dict.fromkeys(line.strip() for line in file.readlines(1 << 20)))[:MOST_NAMES]
    return []
