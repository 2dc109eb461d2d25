"""What the simulated card must have in common with a real one. It ends with an error where it has not."""

import copy
import io
import os

import pytest
import torch
from profiler_kit_models.known import occupy
from torch import nn

CUDA = torch.device("cuda", 0)
x, pinned, pageable = torch.ones(4, device="cuda"), torch.ones(4).pin_memory(), torch.ones(1 << 22)

# Where tensors are.
torch.save(x, saved := io.BytesIO())
on_card = [
    x + 1,
    torch.tensor([1.0], device="cuda"),
    pinned.cuda(),
    pinned.type_as(x),
    x.new_zeros(2),
    copy.deepcopy(x),
]
assert {each.device for each in [*on_card, torch.load(io.BytesIO(saved.getvalue()))]} == {CUDA}
assert not any(each.is_cuda for each in (x.cpu(), pinned + 1, torch.zeros_like(x, device="cpu")))
assert x.to("cuda") is x
with pytest.raises(TypeError):
    x.numpy()
with pytest.raises(RuntimeError, match="device"):
    nn.Linear(4, 1).cuda()(torch.ones(2, 4))

# What waits for the queue.
occupy(1, CUDA)  # Its first call measures the clock.
for waits, call in [
    (True, lambda: x.sum().item()),
    (True, x.cpu),
    (True, x.tolist),
    (True, lambda: x[x > 0]),
    (True, pageable.cuda),
    (True, torch.cuda.synchronize),
    (False, lambda: pinned.to("cuda", non_blocking=True)),
    (False, lambda: x * 2),
]:
    call()  # A kernel's first use may wait while it is loaded.
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    occupy(200, CUDA)
    end.record()
    call()
    assert end.query() == waits, call
    end.synchronize()
    assert start.elapsed_time(end) == pytest.approx(200, rel=0.25)

# Mixed precision, and a graph whose capture changes nothing and whose replays train.
model = nn.Linear(4, 1).to("cuda")
optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0.5), torch.amp.GradScaler(init_scale=4)
with torch.cuda.stream(torch.cuda.Stream()):
    with torch.autocast("cuda"):
        output = model(x)
    scaler.scale(output.sum()).backward()
    scaler.step(optimizer)
assert (output.dtype, model.bias.grad.device, model.bias.grad.item()) == (torch.float16, CUDA, 1)
del output
optimizer.zero_grad()
torch.cuda.synchronize()
before = model.bias.item()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    (model(x).sum() + torch.empty(10**8, dtype=torch.uint8, device="cuda")[:1].zero_()).backward()
    optimizer.step()
torch.cuda.reset_peak_memory_stats()
graph.replay()
graph.replay()
assert model.bias.item() == pytest.approx(before - 1, abs=1e-5)
assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < 10**7
assert torch.cuda.memory_reserved() > 10**8

# Memory runs out, and a fork cannot use the card.
free, _ = torch.cuda.mem_get_info()
held = torch.empty(free // 2, dtype=torch.uint8, device="cuda")
assert torch.cuda.mem_get_info()[0] == pytest.approx(free / 2, rel=0.02)
with pytest.raises(torch.OutOfMemoryError):
    torch.empty(free * 3 // 4, dtype=torch.uint8, device="cuda")
if not (child := os.fork()):
    try:
        torch.ones(1, device="cuda")
    except RuntimeError:
        os._exit(0)
    os._exit(1)
assert os.waitpid(child, 0)[1] == 0
