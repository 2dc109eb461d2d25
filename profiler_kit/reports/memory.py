"""What to say about a step's tensors, and about predictions of them."""

from typing import Any

from profiler_kit.core.config import spell
from profiler_kit.core.memory import KINDS, ModuleMemory, Prediction, Predictions, TensorMemory
from profiler_kit.reports.document import Bar, Heading, Items, KeyValues, Listing, Paragraph, Part, Table
from profiler_kit.reports.text import DASH, joined, percent, scaled

Row = list[str | Bar]
_TITLES = {"optimizer": "optimizer state", "other": "inputs and temporaries"}


def peak_line(memory: TensorMemory) -> str:
    return f"{scaled(memory.peak_bytes, 'B')} at the peak, in {memory.peak_phase}" if memory.peak_bytes else ""


def split(memory: TensorMemory) -> list[Part]:
    most = {kind: getattr(memory, f"{kind}_bytes", None) for kind in KINDS}
    if not (peak := memory.peak_bytes):
        return [
            KeyValues([("Tensors", joined(f"{scaled(n, 'B')} of {_TITLES.get(k, k)}" for k, n in most.items() if n))])
        ]
    rows: list[Row] = [
        [_TITLES.get(kind, kind), scaled(most[kind], "B"), scaled(size, "B"), Bar(size / peak)]
        for kind, size in memory.at_peak_bytes.items()
        if size or most[kind]
    ]
    total: Row = [f"all, in {memory.peak_phase}", "", scaled(peak, "B"), ""]
    return [Table(["Tensors", "At most", "At the peak", ""], [*rows, total], "lrrl")]


def holders(memory: TensorMemory, top: int) -> list[Part]:
    modules: list[Row] = [
        [
            each.name,
            scaled(each.activations_bytes, "B"),
            percent(each.activations_bytes / (memory.activations_bytes or 1)),
        ]
        for each in _outermost(memory.modules, (memory.activations_bytes or 0) / 2)[:top]
    ]
    tensors: list[Row] = [
        [
            joined([each.name, each.module], " in "),
            f"{'x'.join(map(str, each.shape)) or 'scalar'} {each.dtype}",
            str(each.count),
            scaled(each.bytes, "B"),
        ]
        for each in memory.tensors[:top]
    ]
    return [
        *([Table(["Most activations", "Size", "Share"], modules, "wrr")] if modules else []),
        *([Table(["Largest at the peak", "Shape", "Count", "Size"], tensors, "wwrr")] if tensors else []),
    ]


def _outermost(modules: list[ModuleMemory], most_bytes: float) -> list[ModuleMemory]:
    """The modules to list. One that holds most of the model is replaced by its children."""
    parents = {each.name.rpartition(".")[0] for each in modules}
    opened = {"", *(each.name for each in modules if each.activations_bytes > most_bytes and each.name in parents)}
    return [each for each in modules if each.name.rpartition(".")[0] in opened and each.name not in opened]


def describe(found: Predictions, heading: str, names: list[str]) -> list[Part]:
    results, first = found.results, found.results[0]
    parts: list[Part] = [Heading(heading)]
    if len(results) > 1:
        parts.append(_side_by_side(found, names))
    elif first.tensor_memory:
        parts += [KeyValues([("Predicted", peak_line(first.tensor_memory))]), *split(first.tensor_memory)]
        parts += holders(first.tensor_memory, 5)
    for number, result in enumerate(results, 1):
        if found.fit_bytes and result.largest_batch is not None and (result.ways or len(results) == 1):
            parts += _fitting(result, found.fit_bytes, f"#{number}: " * (len(results) > 1))
    said = [
        (f"#{number}" * (len(results) > 1), text)
        for number, each in enumerate(results, 1)
        for text in [*([f"{each.status}: {each.message}"] if each.message else []), *each.notes]
    ]
    parts += [Items(said)] if said else []
    parts += [Listing(text.splitlines()) for text in list(filter(None, (each.traceback for each in results)))[:1]]
    if any(each.tensor_memory for each in results):
        on_cpu = all(each.config.device == "cpu" for each in results)
        device = "A GPU has other kernels: for one, add --device cuda, which needs none."
        parts.append(Paragraph(joined([found.left_out, on_cpu and device], " "), quiet=True))
    return parts


def _side_by_side(found: Predictions, names: list[str]) -> Table:
    figures = ("peak", "parameters", "gradients", "optimizer", "activations")
    rows: list[Row] = [
        [
            str(number),
            name,
            *(scaled(getattr(each.tensor_memory, f"{figure}_bytes", None), "B") for figure in figures),
            *([DASH if each.largest_batch is None else f"{each.largest_batch:,}"] if found.fit_bytes else []),
        ]
        for number, (name, each) in enumerate(zip(names, found.results, strict=True), 1)
    ]
    columns = ["#", "Config", "Peak", "Params", "Grads", "Optim.", "Activ.", *(["Fits"] if found.fit_bytes else [])]
    return Table(columns, rows, "rw" + "r" * (len(columns) - 2))


def _fitting(result: Prediction, fit_bytes: int, lead: str) -> list[Part]:
    size, room = result.largest_batch, scaled(fit_bytes, "B")
    said = f"The largest batch whose tensors fit in {room} is {size:,}, with nothing spare."
    said = said if size else f"No batch fits in {room}."
    if size and not result.config.inference and result.config.accumulate == 1:
        said += " For larger steps, add up several batches with --accumulate."
    rows: list[Row] = [
        [" ".join(f"--{name} {spell(name, value)}" for name, value in way.changes.items()), f"{way.largest_batch:,}"]
        for way in result.ways
    ]
    return [Paragraph(lead + said), *([Table(["To fit more", "Largest batch"], rows, "wr")] if rows else [])]


def metrics(memory: TensorMemory | None) -> dict[str, float | None]:
    return {f"tensor_{name}_bytes": getattr(memory, f"{name}_bytes", None) for name in ("peak", *KINDS[:-1])}


def rows(found: Predictions) -> list[dict[str, Any]]:
    return [
        {**each.config.settings(), "status": each.status, **metrics(each.tensor_memory)}
        | {"largest_batch": each.largest_batch, "message": each.message}
        for each in found.results
    ]
