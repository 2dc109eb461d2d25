"""An ordinary training script, with two lines left over from debugging."""

import gc

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
torch.autograd.set_detect_anomaly(True)
rows = TensorDataset(torch.randn(51_200, 256), torch.randint(10, (51_200,)))
loader = DataLoader(rows, batch_size=512, shuffle=True)
layers = [part for _ in range(8) for part in (nn.Linear(256, 256), nn.ReLU())]
model = nn.Sequential(*layers, nn.Linear(256, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(90):
    for batch, labels in loader:
        loss = F.cross_entropy(model(batch), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        gc.collect()
