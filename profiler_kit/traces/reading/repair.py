"""Recover one damaged event. Only its text is ever changed: an event without sound times is dropped."""

import json
import re
from contextlib import suppress
from typing import Any

import msgspec

from profiler_kit.traces.reading.events import Bare, Event

MAX_LENGTH = 100_000

_NOT_UTF8 = re.compile("[\ud800-\udfff]")
_ESCAPE = re.compile(r'\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|(\\)')
_NAME = re.compile(r'("name"\s*:\s*")(.*?)("\s*(?:,\s*"(?:ph|cat|pid|tid|ts|dur|args|id|s)"\s*:|\}\s*\Z))', re.DOTALL)

_event = msgspec.json.Decoder(Event).decode


def typed(value: Any, text: str) -> tuple[Event | None, bool]:
    """The event in sound JSON, and whether something in it had to be replaced."""
    with suppress(msgspec.DecodeError, UnicodeError):
        return _event(text), False
    if not isinstance(value, dict):
        return None, False
    if _NOT_UTF8.search(again := json.dumps(value, ensure_ascii=False)):
        again = _NOT_UTF8.sub("\ufffd", again)
        return typed(json.loads(again), again)[0], True
    # Other producers write times as text, and put what they like under the keys that we read.
    try:
        bare = msgspec.convert(value, Bare, strict=False)
    except msgspec.ValidationError:
        return None, False
    fields = msgspec.structs.asdict(bare)
    with suppress(msgspec.DecodeError):
        fields["args"] = _event(json.dumps({"args": value.get("args")})).args
    return Event(**fields), False


def mended(text: str) -> Event | None:
    """The event in text that is not JSON: a raw quote, backslash or newline in its name, or broken arguments."""
    text = text.strip(", \t\r\n\0")
    if len(text) > MAX_LENGTH or not text.endswith("}") or text.count('"ph"') != 1:
        return None
    escaped = _ESCAPE.sub(lambda found: "\\\\" if found[1] else found[0], text)
    quoted = _NAME.sub(lambda found: found[1] + json.dumps(found[2])[1:-1] + found[3], text, count=1)
    without_args = re.sub(r',\s*"args"\s*:.*', "}", quoted, flags=re.DOTALL)
    for attempt in (escaped, quoted, without_args):
        with suppress(ValueError):
            return typed(json.loads(attempt, strict=False), attempt)[0]
    return None
