"""Trains, validates an EMA copy and saves in several ways. It writes down what each took by its own clock."""

import copy
import json
import pickle
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint
from safetensors.torch import save_file
from torch.utils.data import DataLoader

seconds = Counter()


@contextmanager
def meter(part):
    started = time.perf_counter()
    yield
    seconds[part] += time.perf_counter() - started
    Path("own.json").write_text(json.dumps(seconds | {"began_at": began_at}))


class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(0.02 if self.training else 0.15)
        return super().forward(x)


class SlowState(dict):
    def items(self):
        time.sleep(0.05)
        return super().items()


model = Net(4, 1)
ema, optimizer = copy.deepcopy(model).eval(), torch.optim.SGD(model.parameters(), lr=0.01)
training, held_out = DataLoader(torch.ones(40, 4), 2), DataLoader(torch.ones(4, 4), 2)
savers = [
    lambda state: torch.save(state, "last.pt"),
    lambda state: save_file(state, "last.safetensors"),
    lambda state: torch.distributed.checkpoint.save(state, checkpoint_id="last"),
]
began_at = time.perf_counter()
for epoch in range(1000):
    for batch in training:
        with meter("steps"):
            model(batch).mean().backward()
            optimizer.step()
    with meter("validation"), torch.no_grad():
        for batch in held_out:
            ema(batch)
    with meter("checkpoints"):
        savers[epoch % 3](SlowState(model.state_dict()))
    assert pickle.loads(pickle.dumps(torch.save)) is torch.save
