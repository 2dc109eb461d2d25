"""Tiny workloads, each with one quirk. Workers load this file as they would a user's."""

import itertools
import os
import signal
import time
from collections import namedtuple
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from profiler_kit import Workload


def _net(*extra):
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), *extra,
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10),
    )  # fmt: skip


class Calls(nn.Module):
    """A layer that calls a function with its input."""

    def __init__(self, action):
        super().__init__()
        self.action = action

    def forward(self, x):
        changed = self.action(x)
        return changed if isinstance(changed, torch.Tensor) else x


def _classify(model, batch_size, scale=1.0):
    return Workload(
        model=model,
        batch=(torch.randn(batch_size, 3, 8, 8), torch.randint(10, (batch_size,))),
        loss=lambda model, batch: scale * F.cross_entropy(model(batch[0]), batch[1]),
        predict=lambda model, batch: model(batch[0]),
    )


def convnet(batch_size, loss_scale=1.0):
    return _classify(_net(), batch_size, loss_scale)


def mlp(batch_size):
    return Workload(model=nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4)), batch=torch.randn(batch_size, 8))


def fixed_batch(batch_size):
    return mlp(4)


def denormal(batch_size, file=None, own_mode=None):
    """Its whole output comes from denormal numbers. It notes the share of them that survives a product."""
    count = 1 << 18
    torch.ones(count).sum()  # Starts the threads, as building a real model does.
    tiny = torch.full((count,), 1 << 20, dtype=torch.int32).view(torch.float32)

    def scale(x):
        kept = tiny * 1e38
        if own_mode is not None:
            torch.set_flush_denormal(own_mode)
        if file:
            with Path(file).open("a") as out:
                out.write(f"{kept.count_nonzero() / count:g}\n")
        return x * kept.mean()

    return Workload(model=nn.Sequential(nn.Linear(8, 8), Calls(scale)), batch=torch.randn(batch_size, 8))


def bare():
    return _net()


def sleeper(batch_size, forward_ms=0.0, backward_ms=0.0, update_ms=0.0):
    """Phases of known length."""
    model = nn.Linear(2, 2)
    model.register_forward_hook(lambda *_: time.sleep(forward_ms / 1000))
    model.weight.register_hook(lambda _: time.sleep(backward_ms / 1000))

    def optimizer(parameters):
        sgd = torch.optim.SGD(parameters, lr=0.01)
        sgd.register_step_post_hook(lambda *_: time.sleep(update_ms / 1000))
        return sgd

    return Workload(model=model, batch=torch.randn(batch_size, 2), optimizer=optimizer)


def faulty(batch_size, fault="none"):
    def strike(x):
        if fault == "raise":
            raise ValueError(f"my own bug {os.environ.get('API_TOKEN', '')}")
        if fault == "abort":
            os.kill(os.getpid(), signal.SIGSEGV)
        if fault == "exit":
            os._exit(7)
        if fault == "hang":
            time.sleep(600)
        if fault == "memory":
            torch.empty(1 << 50)
        if fault == "nan":
            return x * float("nan")
        if fault == "detach":
            return x.detach()

    model = _net()
    model.append(Calls(strike))
    if fault == "frozen":
        model.requires_grad_(False)
    return _classify(model, batch_size)


def diary(batch_size, file, side=0):
    """Notes each call's process, side, times, and whether a profiler was on."""

    def note(x):
        started = time.time()
        time.sleep(0.002)
        with Path(file).open("a") as out:
            out.write(f"{os.getpid()} {side} {started} {time.time()} {int(torch.autograd._profiler_enabled())}\n")

    return _classify(_net(Calls(note)), batch_size)


def wrong_in_channels_last(batch_size):
    """Quick in channels_last, because it then throws its first layer's work away."""

    def cheat(x):
        if x.is_contiguous():
            time.sleep(0.01)
            return x
        return x * 0

    return _classify(_net(Calls(cheat)), batch_size)


def hungry(batch_size, megabytes=0, per_sample=0):
    workload = convnet(batch_size)
    workload.model.ballast = torch.ones((megabytes + per_sample * batch_size) * 250_000)
    return workload


Heads = namedtuple("Heads", "main aux")


class TwoHeads(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.main, self.aux, self.wrap = nn.Linear(4, 3), nn.Linear(4, 2), wrap

    def forward(self, x):
        return self.wrap(main=self.main(x), aux=self.aux(x))


def batch_norm_1d(batch_size):
    return Workload(model=nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), batch=torch.randn(batch_size, 4))


class Counting(nn.Module):
    """Branches on a Python counter, so that every call needs a new graph."""

    def __init__(self):
        super().__init__()
        self.linear, self.calls = nn.Linear(8, 4), 0

    def forward(self, x):
        self.calls += 1
        return self.linear(x) if self.calls % 2 else -self.linear(x)


def recompiling(batch_size):
    torch._dynamo.config.recompile_limit = 2
    return Workload(model=Counting(), batch=torch.randn(batch_size, 8))


def detector(batch_size):
    from torchvision.models.detection import ssdlite320_mobilenet_v3_large

    images = [torch.rand(3, 64, 64) for _ in range(batch_size)]
    targets = [{"boxes": torch.tensor([[4.0, 4, 40, 40]]), "labels": torch.tensor([1])} for _ in images]
    return Workload(model=ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=3), batch=(images, targets))


def slow_backward(batch_size, ms=50):
    class Slow(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            time.sleep(ms / 1000)
            return gradient

    return _classify(_net(Calls(Slow.apply)), batch_size)


class _Slowly(torch.utils.data.Dataset):
    def __init__(self, samples, sample_ms):
        self.samples, self.sample_ms = samples, sample_ms

    def __len__(self):
        return self.samples

    def __getitem__(self, index):
        time.sleep(self.sample_ms / 1000)
        return torch.ones(8)


def loading(batch_size, workers=0, samples=400, sample_ms=5.0, own_size=None):
    batches = torch.utils.data.DataLoader(_Slowly(samples, sample_ms), own_size or batch_size, num_workers=workers)
    return Workload(model=nn.Linear(8, 4), batches=batches)


def running_dry(batch_size):
    return Workload(model=nn.Linear(8, 4), batches=iter([torch.ones(batch_size, 8)] * 2))


def ranked(batch_size, fault="none", pids=None):
    """The fault strikes rank 1 only, once it has taken some steps."""
    calls = itertools.count()
    if pids:
        Path(pids, str(os.getpid())).touch()

    def strike(x):
        if os.environ.get("RANK") != "1":
            return
        time.sleep(0.05 * (fault == "slow"))
        if next(calls) == 3:
            if fault == "die":
                os.kill(os.getpid(), signal.SIGKILL)
            if fault == "raise":
                raise ValueError("my own bug")
            time.sleep(600 * (fault == "hang"))

    return Workload(model=nn.Sequential(nn.Linear(8, 4), Calls(strike)), batch=torch.randn(batch_size, 8))


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


def blocks(batch_size, width=16, depth=4, reads_values=False, rows=8):
    """Each block leaves its input and its hidden layer for backward."""
    rates = torch.linspace(0, 1, depth).tolist()  # As timm's models do.
    model = nn.Sequential(*(Block(width) for _ in rates), *[Calls(lambda x: x.sum().item())] * reads_values)
    nn.init.trunc_normal_(model[0].up.weight, std=0.02)
    return Workload(model=model, batch=torch.randn(batch_size, rows, width), optimizer=torch.optim.AdamW)
