"""The FLOPs of steps that were not counted, from some that were.

A model's FLOPs are a polynomial in its inputs' sizes: linear in the samples, and at most quadratic in a sample's
length or area. So each step is a vector of such terms, and FLOPs are linear in that vector. Where a step's vector is a
combination of counted steps' vectors, its FLOPs are the same combination of theirs. The mean of many steps is one such.
"""

import math
from collections.abc import Hashable
from functools import lru_cache
from itertools import combinations_with_replacement

from profiler_kit.runtime.drivers.inputs import Inputs, elements

Terms = dict[Hashable, float]

MOST_INPUTS = 6
CLOSE, FITS = 0.01, 0.03
"""How near a combination must come to a step's terms, and the fit to each count."""

MOST_GAIN = 8.0
"""How much a combination may magnify an error in the counts, unless a spare count has shown them to be exact."""


@lru_cache(maxsize=256)
def terms_of(inputs: Inputs, samples: float) -> Terms:
    if not inputs.calls:
        return {"samples": samples, "nodes": samples * inputs.nodes}
    terms: Terms = {"nodes": inputs.nodes * (elements(inputs.largest()) or samples)}
    for called, axis, shapes in inputs.calls:
        batch = (shapes[0][axis] if shapes and len(shapes[0]) > axis else samples) or 1
        sizes = [1.0, *(math.prod(x) / (batch if batch in x[:2] else 1) for x in shapes[:MOST_INPUTS])]
        for pair in combinations_with_replacement(range(len(sizes)), 2):
            terms[called, pair] = terms.get((called, pair), 0.0) + batch * sizes[pair[0]] * sizes[pair[1]]
    return terms


class FlopFit:
    def __init__(self) -> None:
        self.counted: list[tuple[Terms, int]] = []
        self.has_failed = False
        """Whether the counts depend on something else than the terms."""

    def add(self, terms: Terms, flops: int) -> None:
        self.counted.append((terms, flops))
        fitted = [(self.estimate(terms), flops) for terms, flops in self.counted]
        self.has_failed |= any(fit is not None and abs(fit - flops) > FITS * flops for fit, flops in fitted)

    def estimate(self, terms: Terms) -> float | None:
        """None if the counted steps do not tell."""
        if self.has_failed or not self.counted:
            return None
        if len(self.counted) == 1 and terms == self.counted[0][0]:
            return self.counted[0][1]
        import numpy as np  # Most loops never get here.

        names = list({name: None for own, _ in self.counted for name, size in own.items() if size})
        if {name for name, size in terms.items() if size} - set(names):
            return None
        known = np.array([[own.get(name, 0.0) for own, _ in self.counted] for name in names], dtype=float)
        scale = known.max(axis=1)
        known, wanted = known / scale[:, None], np.array([terms.get(name, 0.0) for name in names]) / scale
        inverse, counts = np.linalg.pinv(known, rcond=1e-5), np.array([float(flops) for _, flops in self.counted])
        weights, onto_fit = inverse @ wanted, inverse @ known
        if abs(known @ weights - wanted).max() > CLOSE * wanted.max():
            return None
        has_spare = np.unique(known, axis=1).shape[1] > round(onto_fit.trace())
        is_exact = has_spare and np.allclose(onto_fit @ counts, counts, rtol=1e-6)
        flops = float(weights @ counts)
        return flops if flops >= 0 and (is_exact or abs(weights) @ counts <= MOST_GAIN * flops) else None
