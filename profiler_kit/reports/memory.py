"""What to say about a step's tensors."""

from profiler_kit.core.memory import KINDS, ModuleMemory, TensorMemory
from profiler_kit.reports.document import Bar, KeyValues, Part, Table, as_detail, first_rows
from profiler_kit.reports.text import joined, percent, scaled

Row = list[str | Bar]
TITLES = {"optimizer": "optimizer state", "other": "inputs and temporaries"}


def peak_line(memory: TensorMemory) -> str:
    return f"{scaled(memory.peak_bytes, 'B')} at the peak, in {memory.peak_phase}" if memory.peak_bytes else ""


def split(memory: TensorMemory) -> list[Part]:
    most = {kind: getattr(memory, f"{kind}_bytes", None) for kind in KINDS}
    if not (peak := memory.peak_bytes):
        return [
            KeyValues([("Tensors", joined(f"{scaled(n, 'B')} of {TITLES.get(k, k)}" for k, n in most.items() if n))])
        ]
    rows: list[Row] = [
        [TITLES.get(kind, kind), scaled(most[kind], "B"), scaled(size, "B"), Bar(size / peak)]
        for kind, size in memory.at_peak_bytes.items()
        if size or most[kind]
    ]
    total: Row = [f"all, in {memory.peak_phase}", "", scaled(peak, "B"), ""]
    return [Table(["Tensors", "At most", "At the peak", ""], [*rows, total], "lrrl", detail=1)]


def holders(memory: TensorMemory, top: int) -> list[Part]:
    modules: list[Row] = [
        [
            each.name,
            scaled(each.activations_bytes, "B"),
            percent(each.activations_bytes / (memory.activations_bytes or 1)),
        ]
        for each in layers(memory)[:top]
    ]
    most = first_rows(Table(["Most activations", "Size", "Share"], modules, "wrr"), 2, 2, 2, 4, 4)
    return [*([most] if modules else []), *as_detail(3, largest(memory, top))]


def largest(memory: TensorMemory, top: int) -> list[Part]:
    tensors: list[Row] = [
        [
            joined([each.name, each.module], " in "),
            f"{'x'.join(map(str, each.shape)) or 'scalar'} {each.dtype}",
            str(each.count),
            scaled(each.bytes, "B"),
        ]
        for each in memory.tensors[:top]
    ]
    return [Table(["Largest at the peak", "Shape", "Count", "Size"], tensors, "wwrr")] if tensors else []


def layers(memory: TensorMemory) -> list[ModuleMemory]:
    """The modules to list. One that holds most of the model is replaced by its children."""
    modules, most_bytes = memory.modules, (memory.activations_bytes or 0) / 2
    parents = {each.name.rpartition(".")[0] for each in modules}
    opened = {"", *(each.name for each in modules if each.activations_bytes > most_bytes and each.name in parents)}
    return [each for each in modules if each.name.rpartition(".")[0] in opened and each.name not in opened]


def metrics(memory: TensorMemory | None) -> dict[str, float | None]:
    return {f"tensor_{name}_bytes": getattr(memory, f"{name}_bytes", None) for name in ("peak", *KINDS[:-1])}
