"""A loop that copies its batches to a card. The argument names what else it does with them."""

import sys

import torch
from profiler_kit_models.known import occupy
from torch import nn
from torch.utils.data import DataLoader

habit, device = sys.argv[1], torch.device("cuda")
torch.manual_seed(0)
model = nn.Linear(64, 1).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
rows = torch.utils.data.TensorDataset(torch.randn(48, 64), torch.randn(48, 1), torch.rand(48, 1))
loader = DataLoader(rows, batch_size=4)
later = DataLoader(torch.ones(4, 64, device=device))
buffer, total = torch.empty(4, 1).pin_memory(), 0.0


def move(tensor, where):
    return tensor.to(where)


for inputs, targets, weights in loader:
    occupy(10, device)  # A copy that does not wait is then still queued as the host goes on.
    on_card = inputs.to(device)
    if habit == "overwrites":
        inputs.numpy()[:] = 0
    buffer.copy_(weights)
    loss = ((model(on_card) - targets.double().cuda()) * buffer.to(device)).square().mean()
    loss = loss + move(weights, device).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    total += float(loss.detach().to("cpu"))
sys.stdout.write(str((total, move(model.weight.detach(), "cpu").sum().item(), len(list(later)))))
