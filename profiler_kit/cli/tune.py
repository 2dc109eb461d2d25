"""`profkit tune`."""

import inspect
from functools import partial
from typing import Annotated, Any

from profiler_kit.cli import run
from profiler_kit.cli.flags import One, flag, option

_OF_RUN_ONLY = ("rounds", "baseline", "fail_slower", "against", "config", "study", "dry_run")
_OWN = {
    "time": (Annotated[One, option("--time", "DURATION", "For the whole search, such as 90s or 2m. [5m]")], None),
    "exact": (Annotated[bool, flag("--exact", "Keep the precision as it is.")], False),
}


def tune(**options: Any) -> None:
    """Find the fastest correct settings, and prove the gain in fresh rounds.

    \b
      profkit tune -m resnet50
      profkit tune --time 2m train.py --epochs 90

    A setting with one value stays fixed, and one with a LIST is searched over just those values. What is trained,
    such as the batch size, changes only if you give a list for it.
    """
    from profiler_kit import api
    from profiler_kit.measure.request.studies import read_search

    exact = options["exact"]
    run.measure(options, partial(read_search, exact=exact), partial(api.search, exact=exact))


def _signature() -> inspect.Signature:
    own = {
        name: inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default) in _OWN.items()
    }
    shared = inspect.signature(run.run).parameters
    return inspect.Signature([*own.values(), *(x for name, x in shared.items() if name not in (*own, *_OF_RUN_ONLY))])


tune.__signature__ = _signature()  # type: ignore[attr-defined]
