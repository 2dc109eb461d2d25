"""A recipe for Lightning or Hugging Face's trainer gives what was measured, and no more."""

import pytest
import torch
from support import toys
from support.hooked import follow_loop
from torch import nn
from torch.utils.data import DataLoader

pytestmark = pytest.mark.slow

GIVEN_PEAK = {"peak_flops": 1e15, "peak_bandwidth": 1e12}


def lightning_with_clipping():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.net(batch).sum()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", gradient_clip_val=1.0, precision="bf16-mixed", **quiet)
    trainer.fit(Module(), DataLoader(torch.ones(40, 4), 4))
    return trainer.global_step


def test_lightning_can_still_clip_with_a_fused_optimizer_in_mixed_precision():
    watched = follow_loop(lightning_with_clipping, GIVEN_PEAK, settings={"optimizer": "fused"})
    (result,) = watched.run.results
    assert (watched.returned, result.applied["in_use"]) == (10, ["precision", "optimizer"])
    assert result.recipe == [
        "# no edit gives --optimizer: Lightning refuses to clip a fused optimizer's gradients in mixed precision"
    ]


class Blocks(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = toys.blocks(4).model

    def forward(self, x):
        return {"loss": self.blocks(x).square().mean()}


def hugging_face():
    import transformers

    quick = torch._dynamo.lookup_backend("aot_eager")  # Inductor takes a minute.
    torch._TorchCompileInductorWrapper.__call__ = lambda _, graph, inputs, **options: quick(graph, inputs)
    arguments = transformers.TrainingArguments(
        "out", max_steps=10, optim="sgd", use_cpu=True, save_strategy="no", report_to=[], disable_tqdm=True
    )
    model = Blocks()
    transformers.Trainer(model, arguments, train_dataset=[{"x": torch.ones(16)}] * 80).train()


def test_hugging_face_gets_no_option_that_would_change_more_or_fail():
    settings = {"optimizer": "fused", "compile": "on", "checkpointing": "on", "workers": 1}
    (result,) = follow_loop(hugging_face, GIVEN_PEAK, settings=settings).run.results
    assert "no_effect" not in result.applied, result.findings
    recipe = "\n".join(result.recipe)
    assert "dataloader_num_workers=1" in recipe and "model.compile()" in recipe and "torch_compile=" not in recipe
    assert (
        "no edit gives --optimizer: a library makes the optimizer" in recipe and "gradient_checkpointing" not in recipe
    )
