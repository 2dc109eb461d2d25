"""Seed a trial's generators, so that every trial of a script takes the same steps."""

import os
import random

from wrapt import register_post_import_hook


def seed_all(seed: int) -> None:
    """Before the script runs, so that a seed of its own wins."""
    rank = os.environ.get("RANK", "")
    seed = (seed + (int(rank) if rank.isdecimal() else 0)) % 2**32
    random.seed(seed)
    register_post_import_hook(lambda numpy: numpy.random.seed(seed), "numpy")
    register_post_import_hook(lambda torch: torch.manual_seed(seed), "torch")
    register_post_import_hook(lambda paddle: paddle.seed(seed), "paddle")
