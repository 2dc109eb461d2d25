"""Real torch loops whose parts take known times, on a clock that moves only when one of them says so."""

import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import profiler_kit.runtime.clock
from profiler_kit.core.config import Config, Plan
from profiler_kit.measure.options import RunOptions
from profiler_kit.measure.watching.session import Session
from profiler_kit.runtime.backends.pytorch.hooks import TorchHooks
from profiler_kit.runtime.drivers.user_loop import UserLoop

DATA, FORWARD, BACKWARD, UPDATE, OTHER = 7, 3, 5, 2, 1
PHASES = {"data": DATA, "forward": FORWARD, "backward": BACKWARD, "update": UPDATE, "other": OTHER}

now_ns = 0


def spend(ms):
    global now_ns
    now_ns += ms * 10**6


def clock():
    return now_ns


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 1)
        self.last.weight.register_hook(lambda _: spend(BACKWARD))

    def forward(self, x):
        spend(FORWARD)
        return self.last(self.first(x)).mean()


class SGD(torch.optim.SGD):
    def step(self, closure=None):
        loss = super().step(closure)
        spend(UPDATE)
        return loss


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return ((row,) for row in torch.ones(self.samples, 4))


def collate(rows):
    spend(DATA)
    return torch.stack([row[0] for row in rows])


def loader(samples=40, stream=False, **options):
    dataset = Stream(samples) if stream else TensorDataset(torch.ones(samples, 4))
    return DataLoader(dataset, batch_size=4, collate_fn=collate, **options)


def plain(epochs=3, every=1, validate=False, **options):
    model, batches = Net(), loader(**options)
    optimizer = SGD(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for index, batch in enumerate(batches, 1):
            model(batch).backward()
            if index % every == 0:
                optimizer.step()
                optimizer.zero_grad()
                spend(OTHER)
        if validate:
            with torch.no_grad():
                for batch in loader(20):
                    model.eval()(batch)
            model.train()


def closure():
    model = Net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for batch in loader(120):
        optimizer.step(closure=lambda batch=batch: model(batch).backward())
        spend(OTHER)


def clipping():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in loader(120):
        model(batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        spend(UPDATE)
        optimizer.step()
        spend(OTHER)


def checkpointed():
    model = Net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for batch in loader(120):
        torch.utils.checkpoint.checkpoint(model, batch.requires_grad_(), use_reentrant=True).backward()
        optimizer.step()
        spend(OTHER)


def adversarial(critic_steps):
    generator, critic = Net(), Net()
    optimizers = SGD(generator.parameters(), lr=0.01), SGD(critic.parameters(), lr=0.01)
    for index, batch in enumerate(loader(4 * 47)):
        if index % critic_steps == 0:
            generator(batch).backward()
            optimizers[0].step()
        critic(batch).backward()
        optimizers[1].step()


def without_loader(teachers):
    model, teacher = Net(), Net().eval()
    optimizer = SGD(model.parameters(), lr=0.01)
    for index in range(30):
        with torch.no_grad():
            for _ in range(teachers):
                teacher(torch.ones(4, 4))
        model(torch.ones(4, 4)).backward()
        optimizer.step()
        if index == 20 and not teachers:
            with torch.no_grad():
                model.eval()(torch.ones(4, 4))
            model.train()


def between_steps(what):
    """Work around an ordinary step that could pass for validation, and validation that could pass for training."""
    model, teacher, others, batches = Net(), Net().eval(), iter(loader(400)), loader(40)
    optimizer = SGD(model.parameters(), lr=0.01)
    if what == "statistics":
        list(DataLoader(batches.dataset, batch_size=20))
    for _ in range(3):
        for batch in batches:
            with torch.no_grad():
                if what == "pseudo_labels":
                    teacher(batch)
                    batch = next(others)
            model.train()(batch).backward()
            optimizer.step()
            with torch.no_grad():
                if what == "momentum_encoder":
                    teacher(batch)
                if what == "acting":
                    model.eval()(batch)
            optimizer.zero_grad()
            spend(OTHER)
        for batch in loader(20) if what.startswith("validation") else ():
            if what == "validation_in_train_mode":
                model(batch)
            else:
                torch.autograd.grad(model.eval()(batch.requires_grad_()), batch)


def cached():
    model = Net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for batch in itertools.islice(itertools.cycle(loader()), 30):
        model(batch).backward()
        optimizer.step()


def failing_update():
    model = Net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for index, batch in enumerate(loader(120)):
        model(batch).backward()
        optimizer.param_groups[0]["lr"] = "none" if index == 10 else 0.01
        with suppress(TypeError):
            optimizer.step()


def bare_tensors():
    weight = torch.ones(4, requires_grad=True)
    optimizer = SGD([weight], lr=0.01)
    for _ in range(30):
        spend(FORWARD)
        weight.sum().backward()
        optimizer.step()


def scaled(fused):
    model, scaler = Net(), torch.amp.GradScaler("cpu", init_scale=4.0)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    for index, batch in enumerate(loader(120)):
        with torch.autocast("cpu", torch.float16):
            loss = model(batch).float()
        if overflows := index in (10, 11, 20):
            spend(1000)
        scaler.scale(loss * (float("inf") if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


def compiled(what):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = SGD(model.parameters(), lr=0.01)

    def backend(graph, inputs):
        spend(1000)
        return lambda *inputs: (spend(FORWARD), graph(*inputs))[1]

    inner = torch.compile(lambda x: x.relu(), backend=backend, fullgraph=True)
    target = model if what == "module" else lambda x: inner(model(x))
    forward = torch.compile(target, backend=backend, fullgraph=True, dynamic=False)
    for _ in range(3):
        for batch in loader(42):  # The short last batch is compiled anew.
            forward(batch).sum().backward()
            optimizer.step()


def own_profiler():
    with torch.profiler.profile() as profiler:
        plain()
    assert len([event for event in profiler.events() if event.name == "aten::mean"]) == 30


def _watched(name, arguments, plan):
    profiler_kit.runtime.clock.perf_counter_ns = clock
    plan = Plan(**{"trace": False} | plan)
    session = Session(Config(model=name), plan, RunOptions(runs_dir=Path("runs"), mlflow=False), None)
    loop = UserLoop(plan, session.trace_request, session.receive)
    TorchHooks(loop)
    globals()[name](**arguments)
    loop.finish()
    session.conclude("ok", None)
    session.publish()
    return session.run


def watched(name, plan=None, **arguments):
    """The run that hooks make of a loop. They cannot be taken off again, so it has a process of its own."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "profiler_kit.measure.watching.session", "profiler_kit.reports.page"]
    )
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_watched, name, arguments, plan or {}).result()
