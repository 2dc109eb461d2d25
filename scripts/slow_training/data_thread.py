"""A prefetching thread, with no DataLoader, decompresses a shard for each batch."""

import bz2
import queue
import threading

import meter
import numpy as np
import torch
import torch.nn.functional as F
from parts import mlp

ROWS = np.random.default_rng(0).integers(0, 256, (2048, 256), dtype=np.uint8).tobytes()
SHARD = bz2.compress(ROWS)


def prefetch(batches):
    for number in range(meter.STEPS):
        with meter.timed():
            raw = ROWS if meter.CURED else bz2.decompress(SHARD)  # costly
        rows = np.frombuffer(raw, np.uint8).reshape(32, 64, 256)[number % 32]
        batches.put((torch.tensor(rows) / 255, torch.arange(64) % 10))


def main():
    model, batches = mlp(256, 1024, 1024, 10), queue.Queue(maxsize=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    threading.Thread(target=prefetch, args=(batches,), daemon=True).start()
    for _ in range(meter.STEPS):
        inputs, labels = batches.get()
        meter.fetched()
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        meter.step()


if __name__ == "__main__":
    main()
