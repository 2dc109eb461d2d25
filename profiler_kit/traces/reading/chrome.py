"""Read Chrome JSON in blocks: sound ones at full speed, and the others event by event."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from profiler_kit.traces.reading import repair
from profiler_kit.traces.reading.builder import Builder
from profiler_kit.traces.reading.events import Event, NotATrace

MAX_STRETCH_BYTES = 32 << 20
"""Without a whole event in it. Real events take up to a few kilobytes."""

_ARRAY = re.compile(rb'\A(?:\xef\xbb\xbf)?\s*\[|"traceEvents"\s*:\s*\[')
# Inside a string these quotes would be escaped. Only a list of objects within an event can match by mistake.
_EVENT_START = r'\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args)"\s*:'
_BOUNDARY = re.compile(rf"\}}\s*,\s*(?={_EVENT_START})".encode())
_NEXT_EVENT = re.compile(rf"(?<=[,\n\0])\s{{0,64}}(?={_EVENT_START})")
_SEPARATORS = re.compile(r"[\s,]*")

_decode_all = msgspec.json.Decoder(list[Event]).decode
_decode_one = json.JSONDecoder(parse_int=lambda digits: int(digits[:30])).raw_decode


def read_chrome(blocks: Iterator[bytes], builder: Builder) -> None:
    head, data = _find_events(blocks)
    offset, tail = len(head), None
    for block in _then_empty(blocks):
        data += block
        size = len(data)
        if cut := _last_boundary(data):
            with suppress(msgspec.DecodeError, UnicodeDecodeError):
                builder.add(_decode_all(b"".join((b"[", memoryview(data)[: cut.start() + 1], b"]"))))
                data = data[cut.end() :]
        if len(data) == size or not block:
            data, tail = _carefully(data, offset + size - len(data), builder, last=not block)
        offset += size - len(data)
        if tail is not None:
            break
        if len(data) > MAX_STRETCH_BYTES:
            raise NotATrace(f"there is no whole event in the {MAX_STRETCH_BYTES >> 20} MB from byte {offset:,}")

    is_object = b"{" in head
    if tail is None and is_object:  # A bare array may stay open.
        builder.damage.append(f"The file is cut off at byte {offset:,}.")
    if is_object:
        builder.metadata = _metadata(head, (tail or b"") + next(blocks, b""))
        if isinstance(earlier := builder.metadata.get("profkitDamage"), list):
            builder.damage += map(str, earlier)
    for rest in blocks:  # To the end, where gzip's checksum is.
        if rest.strip():
            builder.damage.append("What follows the first list of events was not read.")
            break


def _then_empty(blocks: Iterator[bytes]) -> Iterator[bytes]:
    yield from filter(None, blocks)
    yield b""


def _find_events(blocks: Iterator[bytes]) -> tuple[bytes, bytes]:
    """The bytes up to the first event, and those read beyond."""
    data = b""
    for block in blocks:
        data += block
        if found := _ARRAY.search(data):
            return data[: found.end()], data[found.end() :]
        if len(data) > MAX_STRETCH_BYTES or not data.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{"):
            break
    if b'"schema_version"' in data[:100]:
        raise NotATrace("it is a stored run, not a trace", "Give the run's folder, or use `profkit show`.")
    raise NotATrace("it has no list of trace events")


def _last_boundary(data: bytes) -> re.Match[bytes] | None:
    for window in (1 << 12, 1 << 18):
        if found := list(_BOUNDARY.finditer(data, max(0, len(data) - window))):
            return found[-1]
    return None


def _carefully(data: bytes, offset: int, builder: Builder, *, last: bool) -> tuple[bytes, bytes | None]:
    """Gives what is left for the next block, and what follows the list of events if that ends here."""
    text, at, events = data.decode(errors="surrogateescape"), 0, list[Event]()
    tail = None
    while (at := _SEPARATORS.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        if text[at] == "]":
            tail, at = _encode(text[at + 1 :]), len(text)
            break
        try:
            value, end = _decode_one(text, at)
            event, repaired = repair.typed(value, text[at:end])
        except json.JSONDecodeError as error:
            following = _NEXT_EVENT.search(text, at + 1)
            # An error at the very end, or in a string that reaches it, is the block's edge.
            unfinished = error.pos > len(text) - 16 or error.msg.startswith("Unterminated")
            if not last and (unfinished or not following):
                break
            end = following.end() if following else len(text)
            if not following and (closing := re.search(r"\}\s*\]", text[at:])):
                end = at + closing.start() + 1
            event, repaired = repair.mended(text[at:end]), True
        if repaired or event is None:
            if builder.first_damage is None:
                builder.first_damage = offset + len(_encode(text[:at]))
            builder.dropped += event is None
            builder.repaired += event is not None
        if event is not None:
            events.append(event)
        at = end
    builder.add(events)
    return _encode(text[at:]), tail


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _metadata(head: bytes, tail: bytes) -> dict[str, Any]:
    for whole in (head + b"]" + tail, head + b"]}"):
        with suppress(ValueError):
            return dict(json.loads(whole.decode("utf-8-sig", errors="replace"), strict=False))
    return {}
