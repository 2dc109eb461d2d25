"""Loops whose results must be the same with profkit as without."""

import copy
import io
import itertools
import pickle
import pkgutil

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from support.settled import Convnet, count_graphs


def values(tensors):
    return [torch.as_tensor(each).flatten().tolist() for each in tensors]


def overflowing(style, own_scaler=False, steps=24, bad=(9, 10, 17)):
    """Its first gradients overflow until the scale has fallen, and those of the `bad` steps do at any scale."""
    torch.manual_seed(0)
    first, second = nn.Linear(4, 4), nn.Linear(4, 1)
    groups = [[*first.parameters(), *second.parameters()]]
    if style == "two":
        groups = [list(first.parameters()), list(second.parameters())]
    optimizers = [torch.optim.AdamW(each, 0.01, weight_decay=0.5, fused=style == "fused") for each in groups]
    scaler, passes = torch.amp.GradScaler("cpu", enabled=own_scaler), 3 if style == "accumulate" else 1

    def call(model, inputs):
        with torch.autocast("cpu", torch.float16, enabled=own_scaler):
            return model(inputs).float()

    def backward(optimizer, step):
        optimizer.zero_grad()
        for index in range(passes):
            loss = 10 * call(second, call(first, torch.randn(8, 4))).square().mean()
            scaler.scale(loss * (1e30 if step in bad and not index else 1)).backward()

    history = []
    for step in range(steps):
        for optimizer, weights in zip(optimizers, groups, strict=True):
            if style == "closure" and not own_scaler:
                optimizer.step(lambda optimizer=optimizer, step=step: backward(optimizer, step))
                continue
            backward(optimizer, step)
            scaler.unscale_(optimizer)
            if style == "clip_value":
                nn.utils.clip_grad_value_(weights, 0.1)
            elif style != "closure":
                norm = nn.utils.clip_grad_norm_(weights, 1.0)
            if style != "checks" or norm.isfinite():
                scaler.step(optimizer)
        scaler.update()
        history.append(values([*first.parameters(), *second.parameters()]))
    return history, [values(state.values()) for each in optimizers for state in each.state.values()]


def diverging(by_hand):
    """Its loss is not finite for longer than a scale could be halved, and then is again."""
    model, inputs = nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    nn.init.zeros_(model.weight)
    optimizer = None if by_hand else torch.optim.SGD(model.parameters(), lr=1)
    for step in range(1110):
        model.zero_grad()
        (model(inputs).sum() * (torch.nan if 2 <= step < 1102 else 0.125)).backward()
        if optimizer:
            optimizer.step()
        else:
            model.weight.data -= model.weight.grad
    return model.weight.item()


def fitting_with_lbfgs():
    """The gradients grow within its one step, once the weight has moved."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.constant_(model.weight, 3.875)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=4, max_iter=2, max_eval=3)

    def closure():
        optimizer.zero_grad()
        (loss := (model(torch.ones(1, 1)) - 4).square().sum()).backward()
        return loss

    optimizer.step(closure)
    return model.weight.item()


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(3, 3, 3), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return self.blocks(x).mean()


def trained(model, call=lambda model, images: model(images)):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for _ in range(8):
        optimizer.zero_grad()
        call(model, torch.randn(4, 3, 6, 6)).backward()
        optimizer.step()
    return optimizer


def saving():
    """For each way to save, whether it gives back what the model holds. The second value is the weights' layout."""
    import safetensors.numpy
    from safetensors.torch import load, load_file, save, save_file, save_model

    model, images = Blocks(), torch.randn(4, 3, 6, 6)
    optimizer = trained(model)
    weights, average, state = model.state_dict(), copy.deepcopy(model), optimizer.state[model.blocks[0][0].weight]
    aliased = nn.ModuleDict({"a": model, "b": model})

    def same(found, expected=weights):
        return values(found[name] for name in expected) == values(expected.values())

    def reloaded(write, what):
        write(what, "file")
        return load_file("file")

    def whole(write, read, model):
        write(model, file := io.BytesIO())
        file.seek(0)
        needs_us = write in (torch.save, pickle.dump) and b"profiler_kit" in file.getvalue()
        return not needs_us and same(read(file).state_dict())

    ways = {
        "state_dict": lambda: same(reloaded(save_file, weights)),
        "parameters": lambda: same(reloaded(save_file, dict(model.named_parameters()))),
        "numpy": lambda: same(load(safetensors.numpy.save({name: it.numpy() for name, it in weights.items()}))),
        "buffer": lambda: io.BytesIO().write(model.blocks[0][0].weight.detach().numpy()) == 4 * 81,
        "bytes": lambda: same(load(save(tensors=weights))),
        "average": lambda: same(reloaded(save_file, average.state_dict())),
        "tied": lambda: same({name[2:]: each for name, each in reloaded(save_model, aliased).items()}),
        "optimizer": lambda: same(reloaded(save_file, state), state),
        "resumable": lambda: all(each.is_contiguous() for each in optimizer.state_dict()["state"][0].values()),
        "vector": lambda: (
            nn.utils.parameters_to_vector(model.parameters())[:81].tolist() == values(weights.values())[0]
        ),
        "whole": lambda: whole(torch.save, lambda file: torch.load(file, weights_only=False), model),
        "pickle": lambda: whole(pickle.dump, pickle.load, average),
        "script": lambda: whole(torch.jit.save, torch.jit.load, torch.jit.script(model)),
        "script_average": lambda: whole(torch.jit.save, torch.jit.load, torch.jit.script(average)),
        "trace": lambda: whole(torch.jit.save, torch.jit.load, torch.jit.trace(model, images)),
        "export": lambda: whole(
            torch.export.save, lambda file: torch.export.load(file).module(), torch.export.export(model, (images,))
        ),
        "compile": lambda: bool(torch.compile(average, backend=count_graphs, fullgraph=True)(images).isfinite()),
    }
    return {name: _outcome(way) for name, way in ways.items()}, model.blocks[0][0].weight.stride(1) == 1


def _outcome(way):
    try:
        return way()
    except Exception as error:
        return repr(error)[:300]


def saving_pretrained():
    import accelerate
    import transformers

    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], layer_type="basic")
    transformers.ResNetModel(config).save_pretrained("start")
    model = transformers.ResNetModel.from_pretrained("start").train()
    optimizer = trained(model, lambda model, images: model(images).pooler_output.mean())
    model.save_pretrained("pretrained")
    accelerator = accelerate.Accelerator(cpu=True)
    accelerator.prepare(model, optimizer)
    accelerator.save_model(model, "accelerated")
    accelerator.save_state("state")
    return values(model.state_dict().values()), list(model.state_dict()), next(model.parameters()).stride(1) == 1


def holding_a_state_dict():
    model = Blocks()
    early = model.state_dict()
    trained(model)
    return values(early.values()) == values(model.state_dict().values())


def rolling_back():
    """A fused optimizer is given its own state again, in the middle of the training."""
    torch.manual_seed(0)
    model = Blocks()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    for step in range(10):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 6, 6)).backward()
        optimizer.step()
        if step == 5:
            optimizer.load_state_dict(optimizer.state_dict())
    return nn.utils.parameters_to_vector(model.parameters()).tolist()


def two_folds():
    """Gives the weights that each fold ends with."""
    torch.manual_seed(0)
    weights = []
    for _ in range(2):
        model = Convnet()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
        for (batch,) in DataLoader(TensorDataset(torch.randn(48, 3, 6, 6)), 4, shuffle=True):
            optimizer.zero_grad()
            model(batch).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        weights.append(values(model.parameters()))
    return weights, torch._C._len_torch_dispatch_stack(), torch.autograd._profiler_enabled()


def sabotage(name, after=0):
    """Make one of profkit's functions raise, from its call number `after` on."""
    owner, _, attribute = f"profiler_kit.runtime.{name}".rpartition(".")
    original, calls = getattr(owner := pkgutil.resolve_name(owner), attribute), itertools.count()

    def failing(*args, **kwargs):
        if next(calls) >= after:
            raise RuntimeError("sabotaged")
        return original(*args, **kwargs)

    setattr(owner, attribute, failing)
