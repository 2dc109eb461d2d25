"""Ways to train on a card that a plain loop does not show. The argument names one."""

import copy
import sys
import time

import torch
from profiler_kit_models.known import occupy
from torch import nn

habit = sys.argv[1]
model = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False)).cuda()
batch = torch.ones(8, 64).cuda()


class OnOneCard(nn.DataParallel):
    """Its two replicas run in threads of their own, as on two cards."""

    def scatter(self, inputs, kwargs, device_ids):
        return [(half,) for half in inputs[0].chunk(2)], [{}, {}]

    def replicate(self, module, device_ids):
        return [module, module]

    def gather(self, outputs, device):
        return torch.cat(outputs)


def replicas():
    shared, seen = OnOneCard(model, device_ids=[0]), set()
    shared.device_ids = [0, 0]
    model.register_forward_hook(lambda _, __, output: seen.add(str(output.dtype)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(10):
        shared(batch).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with open("dtypes", "w") as file:
        file.write(" ".join(seen))


def read_loss(loss):
    return loss.item()


def write_log():
    time.sleep(0.02)


def offloading():
    """The optimizer has the weights' copies on the host. The card needs 60 ms for forward, and the log 20 ms."""
    masters = list(copy.deepcopy(model).cpu().parameters())
    optimizer = torch.optim.SGD(masters, lr=1e-3)
    for _ in range(40):
        loss = model(batch).mean()
        occupy(60, batch.device)
        loss.backward()
        read_loss(loss)
        write_log()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad, weight.grad = weight.grad.cpu(), None
        optimizer.step()


class Layers(nn.Sequential):
    def forward(self, inputs):
        """Where all of a model's code is torch's, `Module.compile` compiles nothing in torch 2.11."""
        return super().forward(inputs)


def accumulating():
    model.__class__ = Layers
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(10):
        model(batch).mean().backward()
        first = model[0].weight.grad.data_ptr()
        loss = model(batch).mean()
        assert model[0].weight.grad.data_ptr() != first, "The gradient is still in the graph's memory."
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def waiting():
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(9):
        (loss := model(batch).mean()).backward()
        optimizer.step()
        loss.item(), bool(loss)
        occupy(50, batch.device)
        torch.cuda.empty_cache()


globals()[habit]()
