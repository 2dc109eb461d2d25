"""A caching allocator that never fragments. A storage is on the card if it has a block here."""

import math
import weakref
from dataclasses import dataclass

import torch

from simulated_gpu import CONTEXT_BYTES, MEMORY_BYTES, ledger

BLOCK_BYTES, SEGMENT_BYTES = 512, 2 << 20


@dataclass(eq=False)
class Pool:
    """What a pool has reserved serves no other. A CUDA graph has one of its own."""

    allocated: int = 0
    reserved: int = 0


REPLAYING = Pool()
"""Stands for the addresses that a replayed graph uses again: the allocator sees nothing of them."""


class Allocator:
    def __init__(self):
        self.pool = self._general = Pool()
        self._pools, self._blocks = weakref.WeakSet([self.pool]), {}
        self._peaks = {"allocated": 0, "reserved": 0}
        self.limit_bytes = MEMORY_BYTES

    def new_pool(self):
        self._pools.add(pool := Pool())
        return pool

    def holds(self, storage):
        return storage._cdata in self._blocks

    def add(self, storage):
        key, size = storage._cdata, _rounded(storage.nbytes(), BLOCK_BYTES)
        pool, old, alive = self._blocks.get(key) or (self.pool, 0, None)
        if alive and size == old:
            return
        if pool is not REPLAYING:
            self._reserve(pool, size - old)
            pool.allocated += size - old
            self._peaks = {name: max(peak, self._total(name)) for name, peak in self._peaks.items()}
        self._blocks[key] = pool, size, alive or weakref.ref(storage, lambda _: self._free(key))

    def _free(self, key):
        pool, size, _ = self._blocks.pop(key)
        pool.allocated -= size

    def _reserve(self, pool, size):
        def grow():
            more = _rounded(max(0, pool.allocated + size - pool.reserved), SEGMENT_BYTES)
            total = self._total("reserved") + more
            if fits := not more or (total <= self.limit_bytes and ledger.hold(CONTEXT_BYTES + total)):
                pool.reserved += more
            return fits

        if not grow():
            self.empty_cache()
            if not grow():
                raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB.")

    def _total(self, name):
        return sum(getattr(pool, name) for pool in self._pools)

    def empty_cache(self):
        self._general.reserved = _rounded(self._general.allocated, SEGMENT_BYTES)
        ledger.hold(CONTEXT_BYTES + self._total("reserved"))

    def reset_peaks(self, device=None):
        self._peaks = {name: self._total(name) for name in self._peaks}

    def snapshot(self, *args, **kwargs):
        return [
            {
                "device": 0,
                "segment_pool_id": (0, 0 if pool is self._general else id(pool)),
                "total_size": pool.reserved,
                "allocated_size": pool.allocated,
            }
            for pool in self._pools
            if pool.reserved
        ]

    def stats(self, device=None):
        found = {name: {"all": {"current": self._total(name), "peak": peak}} for name, peak in self._peaks.items()}
        return {"active_bytes": found["allocated"], **{f"{name}_bytes": each for name, each in found.items()}}


def _rounded(size, unit):
    return unit * math.ceil(size / unit)


allocator = Allocator()
