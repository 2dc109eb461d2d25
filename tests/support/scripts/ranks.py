"""Data-parallel training, however its two ranks are started. Rank 1 loads slowly, and each prints its model's dtype."""

import os
import sys
import time

import torch
from torch import nn


class Net(nn.Linear):
    has_printed = False

    def forward(self, x):
        y = super().forward(x)
        if not self.has_printed:
            self.has_printed = True
            os.write(1, f"rank {torch.distributed.get_rank()} computes in {y.dtype}\n".encode())
        return y


def collate(rows):
    time.sleep(0.03 * torch.distributed.get_rank())
    return torch.stack(rows)


def loader():
    return torch.utils.data.DataLoader(torch.ones(8 * 20, 4), batch_size=4, collate_fn=collate)


def train(rank=None):
    if rank is None:
        torch.distributed.init_process_group("gloo")
    else:
        torch.distributed.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(Net(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in loader():
        model(batch).mean().backward()
        optimizer.step()
    torch.distributed.destroy_process_group()


def with_lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net(4, 1)

        def training_step(self, batch):
            return self.net(batch).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, strategy="ddp", **quiet).fit(Module(), loader())


if __name__ == "__main__":
    if (how := sys.argv[1]) in ("spawn", "fork"):
        torch.multiprocessing.start_processes(train, nprocs=2, start_method=how)
    else:
        with_lightning() if how == "lightning" else train()
