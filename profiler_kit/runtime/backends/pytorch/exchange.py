"""Carry each rank's results to rank 0 through the store that torchrun's agent keeps. It needs no shared disk.

It runs as a process of its own, so that the parent imports no framework. Ranks send their stdin, and rank 0
writes what arrives in time to stdout.
"""

import os
import sys
import time
from datetime import timedelta

from torch.distributed import TCPStore

CHUNK_BYTES = 4 << 20
"""The store refuses a value over 8 MB."""


def main(wait_s: float) -> None:
    env = os.environ
    store = TCPStore(env["MASTER_ADDR"], int(env["MASTER_PORT"]), is_master=False, timeout=timedelta(seconds=wait_s))
    prefix = f"profkit/{env.get('TORCHELASTIC_RUN_ID')}/{env.get('TORCHELASTIC_RESTART_COUNT')}"
    if rank := int(env["RANK"]):
        data = sys.stdin.buffer.read()
        starts = range(0, len(data), CHUNK_BYTES)
        for index, start in enumerate(starts):
            store.set(f"{prefix}/{rank}/{index}", data[start : start + CHUNK_BYTES])  # type: ignore[arg-type]
        store.set(f"{prefix}/{rank}", str(len(starts)))
        store.get(f"{prefix}/{rank}")  # `set` does not wait for the store to have it.
        return
    deadline = time.monotonic() + wait_s
    keys = [f"{prefix}/{rank}" for rank in range(1, int(env["WORLD_SIZE"]))]
    while not store.check(keys) and time.monotonic() < deadline:
        time.sleep(0.1)
    for key in keys:
        if store.check([key]):
            sys.stdout.buffer.writelines(store.get(f"{key}/{index}") for index in range(int(store.get(key))))


if __name__ == "__main__":
    main(float(sys.argv[1]))
