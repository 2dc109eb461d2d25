"""Say in one line what the numerical check compared."""

from profiler_kit.core.measurement import Numerics
from profiler_kit.reports.text import joined

_STATE = {"weights": "weights", "buffers": "buffers", "copies": "copies of the weights"}


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _listed(parts: list[str]) -> str:
    return joined([joined(parts[:-1]), *parts[-1:]], " and ")


def what_agrees(found: Numerics, *, is_script: bool) -> str:
    """Of a config that passed."""
    reference = "the script as written" if is_script else "fp32 eager"
    compared = found.compared
    if not compared:
        return f"agrees with {reference} in one step"
    parts = []
    if compared.samples:
        epochs = _count(compared.epochs, "epoch") + ", cut short" * compared.cut_short
        read = f"{_count(compared.samples, 'sample')} of {_count(compared.loaders, 'loader')} in {epochs}"
        parts.append(f"the data apart from random draws ({read})")  # The check seeds the shuffle and each sample.
    if compared.first_step:
        parts.append("the first step")
    if compared.updates and compared.state:
        state = _listed([words for kind, words in _STATE.items() if kind in compared.state])
        parts.append(f"the {state} after {_count(compared.updates, 'update')}")
    missed = [f"the loader of {name}" for name in dict.fromkeys(compared.not_reached)]
    missed += ["a second epoch"] if compared.epochs == 1 else []
    rank = f", on the first of {compared.ranks} ranks" * (compared.ranks > 1)
    return f"agrees with {reference} in {_listed(parts)}{rank}" + (f"; not reached: {joined(missed)}" if missed else "")
