"""Each step ends with a full garbage collection."""

import gc

import meter
import torch
import torch.nn.functional as F
from parts import convnet


def main():
    model, inputs, labels = convnet(), torch.randn(32, 3, 32, 32), torch.arange(32) % 10
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(meter.STEPS // 2):  # Its steps are long.
        loss = F.cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if not meter.CURED:
            with meter.timed():
                gc.collect()  # costly
        meter.step()


if __name__ == "__main__":
    main()
