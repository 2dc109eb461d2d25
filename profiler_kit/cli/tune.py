"""`profkit tune`."""

from functools import partial
from typing import Any

from profiler_kit.cli import flags, run


def tune(script: flags.ScriptArgument = None, arguments: flags.ArgumentsArgument = None, **given: Any) -> None:
    """Find the fastest correct settings, and prove the gain in fresh rounds.

    \b
      profkit tune -m resnet50
      profkit tune --time 2m train.py --epochs 90

    A setting with one value stays fixed, and one with a LIST is searched over just those values. What is trained,
    such as the batch size, changes only if you give a list for it.
    """
    from profiler_kit import api
    from profiler_kit.measure.request.studies import read_search

    exact = "exact" in given
    read, search = partial(read_search, exact=exact), partial(api.search, exact=exact)
    run.measure("tune", script, arguments or [], given, read, search)
