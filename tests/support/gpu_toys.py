"""Workloads for a card, with known times and sizes."""

import time

import torch
from profiler_kit_models.known import occupy
from torch import nn

from profiler_kit import Workload


def _timed(card_ms, **data):
    def loss(model, batch):
        occupy(card_ms, batch.device)
        return model(batch[:, :4]).square().mean()

    return Workload(model=nn.Linear(4, 1), loss=loss, optimizer=lambda x: torch.optim.SGD(x, lr=1e-3), **data)


def loading(batch_size, load_ms, card_ms):
    def collate(samples):
        time.sleep(load_ms / 1000)
        return torch.stack(samples)

    samples = list(torch.randn(2000 * batch_size, 4))
    return _timed(card_ms, batches=torch.utils.data.DataLoader(samples, batch_size, collate_fn=collate))


def copying(batch_size, copy_ms, card_ms):
    """Its batch is as large as this machine copies to the card in `copy_ms`."""
    probe, seconds = torch.ones(1 << 22), []
    for _ in range(3):
        started = time.monotonic()
        probe.cuda().sum().item()
        seconds.append(time.monotonic() - started)
    batch = torch.ones(batch_size, int(probe.numel() * copy_ms / 1000 / min(seconds) / batch_size))
    return _timed(card_ms, batches=[batch] * 1000)


def hungry(batch_size, megabytes_per_sample):
    """It takes that memory for a moment in each step, and never touches it."""

    def loss(model, batch):
        torch.empty(len(batch) * megabytes_per_sample * 10**6, dtype=torch.uint8, device=batch.device)
        return model(batch).square().mean()

    # No matrix product: cuBLAS would keep its workspace in the freed block, which then could not be used again.
    return Workload(model=nn.PReLU(), batch=-torch.ones(batch_size, 4), loss=loss)


def activations(batch_size):
    """Nearly all its memory is activations: 8 MB for each layer's at a batch of 32768."""
    layers = [each for _ in range(6) for each in (nn.Linear(64, 64), nn.Tanh())]
    return Workload(model=nn.Sequential(*layers), batch=torch.randn(batch_size, 64))
