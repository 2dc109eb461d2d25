"""Real torch loops whose parts take known times, on a clock that moves only when one of them says so."""

import itertools
from collections import deque
from contextlib import suppress

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from support import toys

DATA, FORWARD, BACKWARD, UPDATE, OTHER = 7, 3, 5, 2, 1
PHASES = {"data": DATA, "forward": FORWARD, "backward": BACKWARD, "update": UPDATE, "other": OTHER}

now_ns = 0


def spend(ms):
    global now_ns
    now_ns += int(ms * 10**6)


# It stands for lines of the loop itself, which no hook can be put around.
spend.__code__ = spend.__code__.replace(co_name="<lines>")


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
        spend(OTHER)
        nn.utils.clip_grad_norm_((spend(UPDATE / 4) or each for each in model.parameters()), 1.0)
        optimizer.step()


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
        if what == "validation_of_a_copy":  # One batch, of a loader that never ends.
            with torch.inference_mode():
                teacher(next(others))
            continue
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


def get_batch():
    spend(DATA)
    return torch.ones(4, 4)


def fetching_after_forward(inline):
    model = Net()
    optimizer = SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        loss = model(torch.ones(4, 4)).square()
        spend(DATA) if inline else get_batch()
        loss.backward()
        optimizer.step()


class Mixing(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.net = nn.Parameter(torch.eye(4)), Net()

    def forward(self, x):
        spend(FORWARD)
        return self.net(x @ self.mix)

    def training_step(self, x):
        spend(FORWARD)
        return self.net(x @ self.mix)


def round_call(how):
    model = Mixing()
    optimizer = SGD(model.parameters(), lr=0.01)

    def function(x):
        spend(FORWARD)
        return model.net(x @ model.mix)

    for batch in loader(120):
        (function if how == "function" else getattr(model, how))(batch).backward()
        optimizer.step()
        spend(OTHER)


def descend(model):
    spend(UPDATE)
    for weight in model.parameters():
        weight.data -= 0.01 * weight.grad
        weight.grad.data.zero_()


def log():
    spend(OTHER)


def by_hand(inline, every=1, batches=True):
    model = Net()
    for index, batch in enumerate(loader(120 * every) if batches else [torch.ones(4, 4)] * 30 * every, 1):
        model(batch).backward()
        if index % every:
            continue
        if inline:
            spend(UPDATE)
            with torch.no_grad():
                for weight in model.parameters():
                    weight -= 0.01 * weight.grad
            model.zero_grad()
        else:
            descend(model)
        log()


def within_backward():
    model = Net()
    optimizer = SGD([model.first.weight], lr=0.01)
    model.first.weight.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
    for batch in loader(120):
        model(batch).backward()
        spend(OTHER)


def inference(batches=True, then_train=False):
    model = Net().eval()
    with torch.no_grad():
        for batch in loader(120) if batches else [torch.ones(4, 4)] * 30:
            model(batch)
            spend(OTHER)
    if then_train:
        plain()


def never_updating():
    model = Net()
    SGD(model.parameters(), lr=0.01)
    for batch in loader(80):
        model(batch).backward()


class Language(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(9, 4), nn.GRU(4, 4, batch_first=batch_first)

    def forward(self, ids):
        spend(FORWARD)
        return self.rnn(self.embed(ids))[0].mean()


def language(batch_first):
    model = Language(batch_first)
    optimizer = SGD(model.parameters(), lr=0.01)
    for _ in range(30):
        for _ in range(3):
            model(torch.ones((2, 7) if batch_first else (7, 2), dtype=torch.long)).backward()
        optimizer.step()


def keeping(keep, steps=80):
    model = toys.blocks(32).model
    optimizer = torch.optim.AdamW(model.parameters())
    kept = {"nothing": deque(maxlen=1), "a while": deque(maxlen=25)}.get(keep, [])
    total = 0
    for _ in range(steps):
        batch = torch.randn(32, 8, 16)
        output = model(batch)
        loss = output.abs().mean()
        spend(FORWARD)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if keep == "a sum":
            total += loss
        else:
            kept.append({"losses": loss, "numbers": loss.item()}.get(keep, output.detach()))
