"""Loops to apply settings to. Each gives back what it saw, and none knows of profkit."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial

import cloudpickle
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


class Convnet(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.head = nn.Conv2d(3, 4, 3), nn.Linear(4, 1)

    def forward(self, x):
        return self.head(self.conv(x).mean((2, 3))).sigmoid()


class Stream(IterableDataset):
    def __iter__(self):
        return ((image,) for image in torch.randn(48, 3, 6, 6))


def seed_worker(_):
    torch.manual_seed(torch.utils.data.get_worker_info().seed)


def count_graphs(graph, inputs):
    return graph


def training(own=(), kind="AdamW", every=1, steps=12, resumed=False, by_name=False):
    """`own` names what the script does by itself. It has a scheduler, clipping and an EMA copy in any case."""
    torch.manual_seed(0)
    model = Convnet()
    if "channels_last" in own:
        model.to(memory_format=torch.channels_last)
    optimizer = getattr(torch.optim, kind)(model.parameters(), lr=0.01, **({"fused": True} if "fused" in own else {}))
    if resumed:
        optimizer.load_state_dict(saved_state(model))
    if "checkpoint" in own:
        model.head.forward = partial(checkpoint, model.head.forward, use_reentrant=False)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    scaler = torch.amp.GradScaler("cpu", 64.0, enabled="fp16" in own)
    call = torch.compile(model, backend=count_graphs) if "compile" in own else model
    dataset = Stream() if "stream" in own else TensorDataset(torch.randn(4 * steps * every, 3, 6, 6))
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 3} if "workers" in own else {}
    options["worker_init_fn"] = seed_worker
    seen, norms = [], []
    if "compile" not in own:
        model.conv.register_forward_hook(lambda _, __, out: seen.append((out.dtype, out.stride(1) == 1)))
    for index, (batch,) in enumerate(DataLoader(dataset, 4, **options), 1):
        narrow = torch.float16 if "fp16" in own else torch.bfloat16
        with torch.autocast("cpu", narrow, enabled="bf16" in own or "fp16" in own):
            output = model.forward(batch) if by_name else call(batch)
        output = output.float() if {"bf16", "fp16"} & set(own) else output
        scaler.scale(nn.functional.binary_cross_entropy(output, torch.ones(4, 1))).backward()
        if index % every == 0:
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 10.0).item())
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            optimizer.zero_grad()
    return {"seen": seen, "norms": norms, "weights": [each.flatten().tolist() for each in model.parameters()]}


def saved_state(model):
    state = {
        index: {"step": torch.tensor(50.0), "exp_avg": torch.randn(each.shape), "exp_avg_sq": torch.rand(each.shape)}
        for index, each in enumerate(model.parameters())
    }
    group = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "params": list(state), "fused": None}
    return {"state": state, "param_groups": [group]}


def exporting(by_name):
    """All that scripts do with a model between and after its steps."""
    model, images = Convnet(), torch.randn(4, 3, 6, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        (model.forward if by_name else model)(images).sum().backward()
        optimizer.step()
    saved, twin = pickle.dumps(model), copy.deepcopy(model)
    torch.save(model, io.BytesIO())
    nn.init.zeros_(twin.head.weight), nn.init.zeros_(twin.head.bias)
    clone = Convnet.__new__(Convnet)
    clone.__dict__ = vars(model) | {"_modules": twin._modules}
    others = [
        pickle.loads(saved),
        torch.jit.script(model),
        torch.jit.trace(model, images),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (images,)).module(),
        torch.compile(model, backend=count_graphs, fullgraph=True),
        torch.compile(lambda x: model(x), backend=count_graphs, fullgraph=True),
    ]
    return {
        "mentions_us": b"profiler_kit" in saved,
        "twin": torch.cat([twin.forward(images), clone.forward(images), clone(images)]).flatten().tolist(),
        "errors": [(other(images) - model(images)).abs().max().item() for other in others],
    }


def after_training():
    """What a script may do with its own functions and variables, which we have looked at."""
    teacher, model, images = Convnet(), Convnet(), torch.randn(4, 3, 6, 6)
    freed, late = weakref.ref(teacher), nn.Parameter(torch.ones(1))
    with torch.no_grad():
        teacher(images)
    del teacher
    gc.collect()
    was_freed = freed() is None
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def score(x):
        return torch.ones(2000, 500).sum() * 0 + x.detach().mean()

    for step in range(14):
        loss = model(images).mean()
        score(loss)
        (loss + late.sum() / 2 if step == 13 else loss).backward()
        optimizer.step()
    copies = pickle.loads(cloudpickle.dumps(score)), torch.compile(score, backend=count_graphs, fullgraph=True)
    scores = [each(torch.ones(2)).item() for each in (score, *copies)]
    return {"freed": was_freed, "hooked": hasattr(score, "__wrapped__"), "scores": scores, "late": late.grad.item()}


def folds():
    dtypes = []
    for _ in range(2):
        model = Convnet()
        model.conv.register_forward_hook(lambda _, __, out: dtypes.append(out.dtype))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(8):
            model(torch.randn(4, 3, 6, 6)).sum().backward()
            optimizer.step()
    return dtypes


def compiled_step():
    model = Convnet()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loss = torch.compile(lambda x: model(x).sum(), backend=count_graphs)
    for _ in range(8):
        loss(torch.randn(4, 3, 6, 6)).backward()
        optimizer.step()
