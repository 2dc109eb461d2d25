"""A workload's recipe: the lines that give a loop of the user's own a config's settings."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Recipe:
    """The lines that differ from a plain fp32 loop over `model`, `optimizer`, `inputs` and `targets`."""

    model: Any
    before: list[str] = field(default_factory=list)
    each_step: list[str] = field(default_factory=list)
    optimizer: Any = None
    outputs: str = "model(inputs)"
