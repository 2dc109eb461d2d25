"""After every step it exports its model in several ways, and forks a child that exits."""

import copy
import os
import sys

import torch
from torch.utils.tensorboard import SummaryWriter

model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1)), torch.ones(2, 4)
optimizer, writer = torch.optim.SGD(model.parameters(), lr=0.01), SummaryWriter("board")
for step in range(14):
    model(inputs).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    graphs = [torch.jit.trace(model, inputs).inlined_graph, torch.export.export(copy.deepcopy(model), (inputs,)).graph]
    graphs.append(torch.export.export(model, (inputs,), strict=bool(step % 2)).graph)
    assert not any("profiler" in str(graph) for graph in graphs)
    writer.add_graph(model, inputs)
    if (child := os.fork()) == 0:
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
