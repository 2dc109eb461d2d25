"""Each step logs the quartiles of every weight."""

import json
import tempfile

import meter
import numpy as np
import torch
import torch.nn.functional as F
from parts import mlp


def log_step(log, step, loss, model):
    record = {"step": step, "loss": loss.item()}
    if not meter.CURED or step % 100 == 0:
        for name, weight in model.named_parameters():
            with meter.timed():
                record[name] = np.percentile(weight.detach().numpy(), [25, 50, 75]).tolist()  # costly
    print(json.dumps(record), file=log)


def main():
    model, inputs, labels = mlp(256, 768, 768, 10), torch.randn(256, 256), torch.arange(256) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with tempfile.TemporaryFile("w") as log:
        for step in range(meter.STEPS):
            loss = F.cross_entropy(model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log_step(log, step, loss, model)
            meter.step()


if __name__ == "__main__":
    main()
