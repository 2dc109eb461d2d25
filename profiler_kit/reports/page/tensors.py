"""A step's tensors, measured or predicted: their level through the step, and the layers that hold them."""

from collections.abc import Sequence

from profiler_kit.core.memory import ACTIVATIONS, Predictions, TensorMemory
from profiler_kit.reports import memory, predictions
from profiler_kit.reports.document import Heading
from profiler_kit.reports.page import figures, traces
from profiler_kit.reports.page.figures import Page, Piece, Section
from profiler_kit.reports.text import percent, scaled

MOST_LAYERS = 12


def of_predictions(found: Predictions) -> Page:
    several = len(found.results) > 1
    predicted = [
        (f"#{number} {name}" if several else "tensors", each, each.tensor_memory)
        for number, (name, each) in enumerate(zip(predictions.names(found), found.results, strict=True), 1)
        if each.tensor_memory
    ]
    parts: list[Piece] = []
    if predicted:
        limit = min(each.safe_bytes or 0 for _, each, _ in predicted)
        size, unit = figures.byte_unit(max(limit, *(held.peak_bytes or 0 for *_, held in predicted)))
        bars = [(name, _by_kind(held, size), scaled(held.peak_bytes, "B")) for name, _, held in predicted]
        about = f"The dashed line is the safe limit, {scaled(limit, 'B')}." if limit else ""
        table = [predictions.side_by_side(found)] if several else memory.split(predicted[0][2])
        parts.append(Section("The peak", [figures.stacks(bars, f" {unit}", limit / size or None), *table], about))
    if ways := predictions.ways(found):
        parts.append(Section("What fits", ways))
    tabs = []
    for name, each, held in predicted[: traces.MAX_TABS]:
        lines = [(f"safe limit, {scaled(each.safe_bytes, 'B')}", each.safe_bytes)] if each.safe_bytes else []
        sections = [Section("Through the step", _level(held, lines)), Section("Layers", _holders(held))]
        tabs.append(Section(name, [section for section in sections if section.parts]))
    parts += traces.tabbed("Each config", tabs, len(predicted))
    lead = [*predictions.reasons(found), *predictions.troubles(found), *predictions.left_out(found)]
    return Page(predictions.subject(found), predictions.headline(found), parts, lead=lead)


def measured(held: TensorMemory) -> list[Piece]:
    return [*_level(held), *memory.split(held), *_holders(held)]


def _by_kind(held: TensorMemory, unit: float) -> dict[str, float]:
    return {memory.TITLES.get(kind, kind): size / unit for kind, size in held.at_peak_bytes.items() if size}


def _level(held: TensorMemory, limits: Sequence[tuple[str, int]] = ()) -> list[Piece]:
    if not held.series:
        return []
    size, unit = figures.byte_unit(max(level for _, level in [*held.series, *limits]))
    points = [(float(at), level / size) for at, level in held.series]
    title, lines = f"Tensors in {unit}, by the step's operators", [(name, level / size) for name, level in limits]
    return [figures.chart(title, points, held.phases, level=True, limits=lines)]


def _holders(held: TensorMemory) -> list[Piece]:
    total = held.activations_bytes or 1
    sizes = [(each.name, each.activations_bytes) for each in memory.layers(held)[:MOST_LAYERS]]
    if not sizes:
        return [*memory.largest(held, 10)]
    if (rest := total - sum(size for _, size in sizes)) > total / 200:
        sizes.append(("all else", rest))
    size, unit = figures.byte_unit(max(each for _, each in sizes))
    bars = [(name, {ACTIVATIONS: n / size}, f"{scaled(n, 'B')}, {percent(n / total)}") for name, n in sizes]
    return [Heading("What each layer keeps for backward"), figures.stacks(bars, f" {unit}"), *memory.largest(held, 10)]
