"""Keep the text around the lines that take the time, since a report is made from the stored run alone."""

import linecache
import os
from collections.abc import Iterable

from msgspec import structs

from profiler_kit.core.edits import new_lines
from profiler_kit.core.lines import Line, SampledLines, short_path
from profiler_kit.core.secrets import Secrets

CONTEXT, WITH_CONTEXT, LONGEST = 3, 8, 200


def with_source(sampled: SampledLines, lines: Iterable[Line]) -> SampledLines:
    """Add the text of these lines, and that around the first few of them."""
    source, secrets = {file: dict(text) for file, text in sampled.source.items()}, Secrets()
    patched = new_lines(sampled.edits) if sampled.edits else {}
    for rank, line in enumerate(lines):
        context = CONTEXT if rank < WITH_CONTEXT else 0
        path = line.file if line.file.startswith("<") else os.path.join(sampled.folder, line.file)
        known = source.setdefault(short_path(line.file, sampled.folder), {})
        texts = patched.get(os.path.realpath(path), linecache.getlines(path))
        for number in range(max(1, line.line - context), line.line + context + 1):
            if number not in known and number <= len(texts):
                known[number] = secrets.hide_text(texts[number - 1].rstrip())[:LONGEST]
    return structs.replace(sampled, source=source)
