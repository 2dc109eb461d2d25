"""While profkit counts and traces, it exports its model in several ways, and forks a child that exits."""

import os
import sys

sys.modules["tensorflow"] = None  # TensorBoard would spend ten seconds on importing it.
import torch  # noqa: E402
from torch.utils.tensorboard import SummaryWriter  # noqa: E402

model, inputs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 1)), torch.ones(2, 4)
optimizer, writer = torch.optim.SGD(model.parameters(), lr=0.01), SummaryWriter("board")
for step in range(20):
    model(inputs).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step not in (1, 6, 7):
        continue
    graphs = [
        torch.jit.trace(model, inputs).inlined_graph,
        torch.export.export(model, (inputs,), strict=step == 7).graph,
    ]
    assert not any("profiler" in str(graph) for graph in graphs)
    writer.add_graph(model, inputs)
    if (child := os.fork()) == 0:
        sys.exit(7)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
