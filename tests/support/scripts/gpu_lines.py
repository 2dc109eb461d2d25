"""Kernels of known lengths in every phase, all waited for on a later line. A comment names each line."""

import torch
from profiler_kit_models.known import _cycles_per_ms
from torch import nn

device, MS = torch.device("cuda"), round(_cycles_per_ms())


class Busy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        torch.cuda._sleep(30 * MS)  # custom
        return gradient


class Model(nn.Linear):
    def forward(self, x):
        torch.cuda._sleep(20 * MS)  # model
        return Busy.apply(super().forward(x))


model = Model(4, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
optimizer.register_step_pre_hook(lambda *_: torch.cuda._sleep(10 * MS))  # update
for batch in torch.utils.data.DataLoader(torch.randn(100, 4), 2):
    loss = model(batch.to(device)).sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()  # wait
