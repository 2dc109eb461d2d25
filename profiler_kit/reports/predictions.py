"""What to say about predictions of memory: whether a step fits, and what does."""

from typing import Any

from profiler_kit.core.config import labels, spell, varying
from profiler_kit.core.memory import Prediction, Predictions
from profiler_kit.reports import memory
from profiler_kit.reports.document import Bar, Heading, Items, KeyValues, Listing, Paragraph, Part, Table
from profiler_kit.reports.single import settings_line
from profiler_kit.reports.text import DASH, joined, scaled

Row = list[str | Bar]


def describe(found: Predictions) -> list[Part]:
    parts: list[Part] = [Heading(subject(found)), Paragraph(f"{headline(found)}."), *reasons(found)]
    if len(found.results) > 1:
        parts.append(side_by_side(found))
    elif held := found.results[0].tensor_memory:
        parts += [*memory.split(held), *memory.holders(held, 5)]
    return [*parts, *ways(found), *troubles(found), *left_out(found)]


def subject(found: Predictions) -> str:
    configs = [each.config for each in found.results]
    model = configs[0].model if "model" not in varying(configs) else ""
    return joined([model, settings_line(configs[0], [*varying(configs), "threads"])], ": ")


def names(found: Predictions) -> list[str]:
    return labels([each.config for each in found.results], short=True)


def headline(found: Predictions) -> str:
    known = {f"#{number}": each for number, each in enumerate(found.results, 1) if each.needed_bytes}
    if not known:
        return "Nothing could be predicted"
    judged = {number: each for number, each in known.items() if each.fits is not None}
    if not judged:
        needs = sorted(each.needed_bytes or 0 for each in known.values())
        span = joined(dict.fromkeys(scaled(size, "B") for size in (needs[0], needs[-1])), " to ")
        return f"A step needs {span} of memory, with its spare"
    room = scaled(found.fit_bytes, "B")
    if len(found.results) == 1:
        return _verdict(found.results[0], room)
    if not (fitting := [number for number, each in judged.items() if each.fits]):
        return f"No: no predicted config fits safely in {room}"
    if len(fitting) == len(found.results):
        return f"Yes: every config fits in {room}"
    return f"Yes for {joined(fitting)}: {len(fitting)} of {len(found.results)} configs can be expected to fit in {room}"


def _verdict(result: Prediction, room: str) -> str:
    batch, safe = f"a batch of {result.config.samples:,}", result.safe_batch
    if result.fits:
        return f"Yes: {batch} fits in {room}" + (f". Up to {safe:,} is safe" if safe else "")
    is_close = result.config.samples <= (result.largest_batch or 0)
    said = f"No: {batch} {'leaves too little spare' if is_close else 'does not fit'} in {room}"
    return said if safe is None else f"{said}. The safe batch is {safe:,}" if safe else f"{said}. No batch is safe"


def reasons(found: Predictions) -> list[Part]:
    """The figures that the headline of one config rests on."""
    if len(found.results) > 1 or not (result := found.results[0]).tensor_memory:
        return []
    rows = [("Tensors", memory.peak_line(result.tensor_memory))]
    if found.fit_bytes and result.safe_bytes is not None:
        spare = scaled(found.fit_bytes - result.safe_bytes, "B")
        rows.append(("Safe limit", f"{scaled(result.safe_bytes, 'B')}, which leaves {spare} spare"))
    elif result.needed_bytes:
        spare = scaled(result.needed_bytes - (result.tensor_memory.peak_bytes or 0), "B")
        rows.append(("Spare", f"{spare}. For a device's safe batch, add its size, as in --fit 24GB."))
    if result.largest_batch:
        rows.append(("Largest batch", f"{result.largest_batch:,}, with nothing spare"))
    return [KeyValues(rows)]


def side_by_side(found: Predictions) -> Table:
    figures = ("peak", "parameters", "gradients", "optimizer", "activations")
    rows: list[Row] = [
        [
            str(number),
            name,
            *([DASH if each.safe_batch is None else f"{each.safe_batch:,}"] if found.fit_bytes else []),
            *(scaled(getattr(each.tensor_memory, f"{figure}_bytes", None), "B") for figure in figures),
        ]
        for number, (name, each) in enumerate(zip(names(found), found.results, strict=True), 1)
    ]
    columns = ["#", "Config", *["Safe batch"] * bool(found.fit_bytes), "Peak", "Params", "Grads", "Optim.", "Activ."]
    return Table(columns, rows, "rw" + "r" * (len(columns) - 2))


def ways(found: Predictions) -> list[Part]:
    several = len(found.results) > 1
    return [part for at, each in enumerate(found.results, 1) for part in _ways(each, f" in #{at}" * several)]


def _ways(result: Prediction, whose: str) -> list[Part]:
    rows: list[Row] = [
        [" ".join(f"--{name} {spell(name, value)}" for name, value in way.changes.items()), f"{way.safe_batch:,}"]
        for way in result.ways
    ]
    parts: list[Part] = [Table([f"To fit more{whose}", "Safe batch"], rows, "wr")] if rows else []
    can_add_up = result.safe_batch and not (result.fits or result.config.inference or whose)
    if can_add_up and result.config.accumulate == 1:
        parts.append(Paragraph("To keep the samples of a step, add up several smaller batches with --accumulate."))
    return parts


def troubles(found: Predictions) -> list[Part]:
    said = [
        (f"#{number}" * (len(found.results) > 1), text)
        for number, each in enumerate(found.results, 1)
        for text in [*([f"{each.status}: {each.message}"] if each.message else []), *each.notes]
    ]
    tracebacks = [each.traceback for each in found.results if each.traceback]
    return [*([Items(said)] if said else []), *(Listing(text.splitlines()) for text in tracebacks[:1])]


def left_out(found: Predictions) -> list[Part]:
    if not any(each.tensor_memory for each in found.results):
        return []
    on_cpu = all(each.config.device == "cpu" for each in found.results)
    device = "A GPU has other kernels: for one, add --device cuda, which needs none."
    return [Paragraph(joined([found.left_out, on_cpu and device], " "), quiet=True)]


def rows(found: Predictions) -> list[dict[str, Any]]:
    return [
        {**each.config.settings(), "status": each.status, **memory.metrics(each.tensor_memory)}
        | {name: getattr(each, name) for name in ("largest_batch", "message", "needed_bytes", "fits", "safe_batch")}
        for each in found.results
    ]
