"""A run's findings as one list, with each said once."""

from profiler_kit.analysis.findings import mistakes
from profiler_kit.core.result import Run
from profiler_kit.reports.document import ALWAYS, VERBOSE, Items, Part
from profiler_kit.reports.text import joined

ADVICE = (
    "input_bound", "large_remainder", "heavy_optimizer", "layout_conversions", "dtype_conversions", "unfused_operators",
    "misaligned_dimensions", "gpu_idle", "host_sync", "graph_breaks", "exposed_communication", "padding",
    *mistakes.CODES,
)  # fmt: skip
"""These only say what would be faster. Any other may be a reason to doubt a figure, and is always printed."""

_ALIKE = (
    "noisy_machine", "page_faults", "exposed_communication", "phases_uncertain", "heavy_optimizer", "dtype_conversions",
    "layout_conversions", *mistakes.CODES,
)  # fmt: skip
"""These differ from config to config only in their figures, so one message stands for all."""


def listed(run: Run) -> list[Part]:
    """Without a heading. Of several configs, the advice for the best one comes first."""
    if len(run.results) == 1:
        return [Items([(each.code, each.message) for each in found])] if (found := run.results[0].findings) else []
    chosen = {best.best for best in run.best}
    said: dict[tuple[str, str], list[int]] = {}
    having: dict[str, set[int]] = {}
    for index in sorted(range(len(run.results)), key=lambda index: index not in chosen):
        for finding in run.results[index].findings:
            said.setdefault((finding.code, finding.message), []).append(index)
            having.setdefault(finding.code, set()).add(index)
    rows, levels, seen = [], [], set()
    for (code, message), indexes in said.items():
        if code not in (*_ALIKE, *ADVICE, "unsettled"):
            level = ALWAYS
        elif code in seen and code in _ALIKE:
            continue
        elif code in seen:
            level = VERBOSE
        else:
            level = ALWAYS if code not in ADVICE else 1 if not chosen or indexes[0] in chosen else 5
            message = message if having[code] == set(indexes) else f"For #{indexes[0] + 1}: {message}"
            indexes = list(having[code])
        seen.add(code)
        rows.append((f"{code} ({joined(f'#{index + 1}' for index in sorted(indexes))})", message))
        levels.append(level)
    return [Items(rows, detail=levels)] if rows else []
