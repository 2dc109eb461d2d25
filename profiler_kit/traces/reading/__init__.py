"""Read a trace of any dialect into columns."""

import gzip
import os
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

from profiler_kit.core.errors import ProfkitError
from profiler_kit.traces.columns import TraceColumns
from profiler_kit.traces.reading.builder import Builder
from profiler_kit.traces.reading.chrome import read_chrome
from profiler_kit.traces.reading.events import NotATrace
from profiler_kit.traces.reading.formats import other_format

BLOCK_BYTES = 2 << 20
MAX_UNPACKED_BYTES = 16 * 10**9
PROJECT_AFTER_BYTES = 64 << 20

_FORMATS = "profkit reads Chrome JSON traces and XSpace (.xplane.pb), gzipped or not."


def read_trace(path: Path) -> TraceColumns:
    builder, first = Builder(), b""
    try:
        with path.open("rb") as file:
            blocks = _blocks(file, builder)
            first = next(blocks, b"")
            if not first.strip():
                raise NotATrace("it is empty, or its compression is damaged")
            if _is_xspace(first, path):
                from profiler_kit.traces.reading.xspace import read_xspace  # protobuf is slow to import.

                read_xspace(chain([first], blocks), builder)
            else:
                read_chrome(chain([first], blocks), builder)
        return builder.finish()
    except OSError as error:
        raise ProfkitError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except RecursionError:
        raise ProfkitError(f"Cannot read {path}: its JSON is nested too deeply.", _FORMATS) from None
    except NotATrace as error:
        if other := other_format(first, path):
            hint = " ".join(filter(None, (other[1], _FORMATS)))
            raise ProfkitError(f"Cannot read {path}: it is {other[0]}.", hint) from None
        raise ProfkitError(f"Cannot read {path}: {error.args[0]}.", (*error.args[1:], _FORMATS)[0]) from None


def _is_xspace(start: bytes, path: Path) -> bool:
    # XSpace starts with the byte of a newline, so JSON that starts with an empty line needs telling apart.
    return ".pb" in path.suffixes or (start[:1] == b"\n" and b"\x12" in start[:24])


def _blocks(file: IO[bytes], builder: Builder) -> Iterator[bytes]:
    """The unpacked bytes, as far as they can be unpacked."""
    size, total = os.fstat(file.fileno()).st_size, 0
    packed = file.peek(2)[:2] == b"\x1f\x8b"  # type: ignore[attr-defined]
    stream = gzip.GzipFile(fileobj=file) if packed else file
    ended = False
    while not ended:
        parts, length = [], 0
        try:
            # In small reads, because a read that fails gives nothing back.
            while length < BLOCK_BYTES and (part := stream.read1(BLOCK_BYTES - length)):  # type: ignore[union-attr]
                parts.append(part)
                length += len(part)
            ended = length < BLOCK_BYTES
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            builder.damage.append(f"Unpacking stopped after {total + length:,} bytes ({error}).")
            ended = True
        total += length
        # Judged by how well the start was packed, so that a bomb is refused before it is unpacked.
        expected = total * size / file.tell() if packed and size and total > PROJECT_AFTER_BYTES else size
        if max(total, expected) > MAX_UNPACKED_BYTES:
            raise NotATrace(f"it unpacks to over {MAX_UNPACKED_BYTES // 10**9} GB", "Trace fewer steps.")
        yield b"".join(parts)
