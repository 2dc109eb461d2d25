"""The nodes that a run has reserved. Each holds one round at a time."""

import functools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import ray

from profiler_kit.core.errors import ProfkitError
from profiler_kit.measure.request.study import Study
from profiler_kit.measure.workers.cluster import bundle, node_selection, ray_connection
from profiler_kit.measure.workers.cluster.node import Node
from profiler_kit.measure.workers.cluster.node_selection import Offer
from profiler_kit.measure.workers.cluster.remote import RemoteSite
from profiler_kit.measure.workers.sites import Item, NoSiteLeft, Site, SiteLost

ATTEMPTS = 2
RESERVE_S = 20.0
OTHERS_S = 5.0
"""How much longer the other nodes get, once one is ready."""

log = logging.getLogger(__name__)


class Pool:
    """Threads hold `_turn` except while they wait, so that the scheduler's code need not know of them."""

    def __init__(self, scratch: Path, preload: list[str]) -> None:
        self._scratch, self._preload = scratch, preload
        self._turn = threading.Condition(threading.Lock())
        self._turn.acquire()
        self._sites: list[RemoteSite] = []
        self._free: list[RemoteSite] = []
        self._pack = functools.cache(bundle.pack)  # Every node gets the same code, whatever is edited meanwhile.
        self._stopping = False
        self.notes: list[str] = []

    def reserve(self, studies: list[Study], most: int) -> None:
        offers, unfit = ray_connection.offers()
        kinds = node_selection.choose(offers, studies)
        need = node_selection.need_of(studies, kinds[0][0])
        for like in (like for like in kinds if node_selection.need_of(studies, like[0]).gpus == need.gpus):
            if busy := self._reserve(like, node_selection.need_of(studies, like[0]), most):
                unfit |= dict.fromkeys(busy, "is busy")
            if self._sites:
                unfit |= {each.name: "is unlike the others" for each in offers if each not in like}
                self.notes += [f"Node {name} was left out: it {why}." for name, why in unfit.items()]
                return
        raise ProfkitError(
            f"No node has had {need.cpus} CPU(s) and {need.gpus} GPU(s) free within {RESERVE_S:g} s.",
            "`ray status` shows what holds them. Try again later, or lower --threads.",
        )

    def _reserve(self, like: list[Offer], need: node_selection.Need, most: int) -> list[str]:
        """Take up to `most` nodes, and name those that were wanted and had no room."""
        actor = ray.remote(num_cpus=need.cpus, num_gpus=need.gpus, max_concurrency=2)(Node)  # To close a busy one.
        started = [
            actor.options(scheduling_strategy=ray_connection.on_node(each.id)).remote(self._preload) for each in like
        ]
        roots = [each.root.remote() for each in started]
        if ray.wait(roots, timeout=RESERVE_S)[0]:
            ray.wait(roots, num_returns=min(most, len(roots)), timeout=OTHERS_S)
        busy = []
        for offer, handle, root in zip(like, started, roots, strict=True):
            site = RemoteSite(offer.name, handle, need.cpus, self._scratch, self._get, self._pack)
            with suppress(ray.exceptions.RayError):
                site.root = ray.get(root, timeout=0)
            if site.root and len(self._sites) < most:
                self._sites.append(site)
            else:
                busy += [offer.name] if not site.root else []
                _release(site)
        self._free = list(self._sites)
        return busy if len(self._sites) < most else []

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def _get(self, result: Any) -> Any:
        try:
            with self._waiting():
                while not self._stopping:
                    with suppress(ray.exceptions.GetTimeoutError):
                        return ray.get(result, timeout=1)
        except ray.exceptions.RayTaskError as error:
            raise SiteLost(f"failed ({error.cause!r})") from None
        except ray.exceptions.RayError:
            raise SiteLost("was lost") from None
        except KeyboardInterrupt:
            self._stopping = True
        raise KeyboardInterrupt

    def use(self, action: Callable[[Site], Item]) -> Item:
        for attempt in range(1, ATTEMPTS + 1):
            self._turn.wait_for(lambda: self._free or not self._sites or self._stopping)
            if self._stopping:
                raise KeyboardInterrupt
            if not self._sites:
                raise NoSiteLeft("Every reserved node was lost.")
            site = self._free.pop(0)
            try:
                return action(site)
            except SiteLost as lost:
                self._sites.remove(site)
                ray.kill(site.actor)
                again = ", and its round was run again on another" if self._sites and attempt < ATTEMPTS else ""
                self.notes.append(f"Node {site.node} {lost}{again}.")
                log.warning("Node %s %s.", site.node, lost)
            finally:
                self._free += [site] if site in self._sites else []
                self._turn.notify_all()
        raise NoSiteLeft(f"{ATTEMPTS} nodes were lost in the same round, so one of its configs may be the cause.")

    def each(self, action: Callable[[Item], object], items: Iterable[Item]) -> None:
        errors: list[BaseException] = []

        def in_turn(item: Item) -> None:
            with self._turn:
                try:
                    if not errors and not self._stopping:
                        action(item)
                except BaseException as error:
                    errors.append(error)

        items = list(items)
        with self._waiting(), ThreadPoolExecutor(max(1, len(self._sites))) as threads:
            try:
                list(threads.map(in_turn, items))
            except KeyboardInterrupt:
                with self._turn:
                    self._stopping = True
                    self._turn.notify_all()
        if errors or self._stopping:
            raise errors[0] if errors else KeyboardInterrupt

    def close(self) -> None:
        for site in self._sites:
            _release(site)


def _release(site: RemoteSite) -> None:
    if site.root:
        with suppress(ray.exceptions.RayError):
            ray.get(site.actor.close.remote(), timeout=OTHERS_S)
    ray.kill(site.actor)
