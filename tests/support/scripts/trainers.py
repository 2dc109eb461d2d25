"""One slow dataset under each high-level trainer: 4 samples a batch, 2 batches a step, and slower validation."""

import sys
import time

import torch
from torch import nn
from torch.utils.data import DataLoader


class Slow(torch.utils.data.Dataset):
    def __init__(self, size, sample_s):
        self.size, self.sample_s = size, sample_s

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        time.sleep(self.sample_s)
        return {"x": torch.ones(4), "labels": torch.ones(1)}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": (self.linear(x) - labels).square().mean()}


training, validation = Slow(120, 0.002), Slow(12, 0.05)

if sys.argv[1] == "lightning":
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=2, accumulate_grad_batches=2, accelerator="cpu", logger=False, enable_checkpointing=False
    )
    trainer.fit(Module(), DataLoader(training, 4), DataLoader(validation, 4))
else:
    import transformers

    arguments = transformers.TrainingArguments(
        "out", num_train_epochs=2, per_device_train_batch_size=4, gradient_accumulation_steps=2, use_cpu=True,
        per_device_eval_batch_size=4, eval_strategy="epoch", save_strategy="no", report_to=[],
    )  # fmt: skip
    transformers.Trainer(Net(), arguments, train_dataset=training, eval_dataset=validation).train()
