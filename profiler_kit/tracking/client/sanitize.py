"""Fit names and values to what MLflow accepts. The run.json artifact keeps them whole."""

import hashlib
import math
import re
from collections.abc import Mapping
from typing import Any

from profiler_kit.core.config import spell

MAX_KEY = 250
MAX_PARAM = 6_000
MAX_TAG = 5_000


def key(name: str) -> str:
    """A name that MLflow accepts. A changed one gets a hash of the original, so `a(b)` and `a[b]` stay apart."""
    safe = re.sub(r"[^A-Za-z0-9_./ -]", "_", name)
    safe = "/".join(part if part.strip(". ") else "_" for part in safe.split("/"))
    safe = re.sub(r"^\.\.", "__", safe)
    if safe == name and len(name) <= MAX_KEY:
        return name
    return f"{safe[: MAX_KEY - 9]}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def cut(text: str, limit: int) -> str:
    mark = " [cut: see run.json]"
    text = text.replace("\0", "\\x00")
    return text if len(text) <= limit else text[: limit - len(mark)] + mark


def texts(values: Mapping[str, Any], limit: int) -> dict[str, str]:
    return {key(name): cut(spell(name, value), limit) for name, value in values.items() if value is not None}


def is_storable(value: float) -> bool:
    """Whether MLflow stores this number as it is. It would turn infinity into the largest float."""
    return math.isfinite(value)
