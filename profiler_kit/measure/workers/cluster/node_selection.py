"""What a run needs of a node, and which of a cluster's nodes it gets. Nothing here talks to Ray."""

from dataclasses import dataclass

from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK, FRAMEWORKS
from profiler_kit.measure.request.study import Study


@dataclass(frozen=True, kw_only=True)
class Offer:
    id: str
    name: str
    cpus: int
    gpus: int
    kind: str
    """Its hardware and software in words. Only nodes that agree in it may share a run."""

    packages: frozenset[str] = frozenset()
    """The frameworks' packages that it has."""


@dataclass(frozen=True)
class Need:
    cpus: int
    gpus: int


def need_of(studies: list[Study], offer: Offer) -> Need:
    """The most that any config takes there. Without --threads that is all cores, or the share of its GPUs."""
    cpus = gpus = 0
    for study in studies:
        ranks = max(study.axes.get("ranks", [1]))
        for device in study.axes.get("device", ["cuda" if offer.gpus else "cpu"]):
            cards = 0 if device == "cpu" else int(device.partition(":")[2] or 0) + ranks
            share = offer.cpus * cards // offer.gpus if cards and offer.gpus else offer.cpus
            threads = max(study.axes.get("threads", [0]))
            cpus, gpus = max(cpus, ranks * threads or share, ranks), max(gpus, cards)
    return Need(cpus, gpus)


def choose(offers: list[Offer], studies: list[Study]) -> list[list[Offer]]:
    """The nodes that are large enough, in sets of like ones: those with GPUs first, then the larger sets."""
    kinds: dict[tuple[str, int, int], list[Offer]] = {}
    wanted = {
        FRAMEWORKS[name].install[0]
        for study in studies
        for name in study.axes.get("framework", [DEFAULT_FRAMEWORK])
        if name in FRAMEWORKS and name not in study.plan.python
    }
    # Where no node has them, starting the framework says what to install.
    offers = [offer for offer in offers if wanted <= offer.packages] or offers
    for offer in offers:
        need = need_of(studies, offer)
        if offer.cpus >= need.cpus and offer.gpus >= need.gpus:
            kinds.setdefault((offer.kind, offer.cpus, offer.gpus), []).append(offer)
    if not kinds:
        largest = max(offers, key=lambda offer: (offer.gpus, offer.cpus))
        need = need_of(studies, largest)
        raise ProfkitError(
            f"A round needs {need.cpus} CPU(s) and {need.gpus} GPU(s) on one node, and the cluster's largest has "
            f"{largest.cpus} and {largest.gpus}.",
            "Lower --threads or --ranks, or choose another --device.",
        )
    return sorted(kinds.values(), key=lambda like: (not need_of(studies, like[0]).gpus, -len(like), -like[0].cpus))
