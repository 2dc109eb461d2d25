"""Each setting's edits are made to a script, and the patched script is run without profkit."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from support.hooked import follow_loop, in_new_process

from profiler_kit.core.edits import new_arguments, new_files
from profiler_kit.runtime.backends.pytorch.settings import script_editor

PLAN = {"peak_flops": 1e12, "peak_bandwidth": 1e11}
WASTEFUL = """\
import argparse
import gc

import cv2
import torch
from torch import nn
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser()
parser.add_argument("-j", "--workers", type=int, default=0)
args = parser.parse_args()
torch.set_deterministic_debug_mode("error")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Conv2d(2, 2, 3), nn.Tanh()) for _ in range(2)))

    def forward(self, x):
        return (hidden := self.blocks(x)).sigmoid(), hidden.stride(1), hidden.dtype


def build():
    return Net().to("cpu")


torch.manual_seed(0)
net = build()  # the model
net.apply(lambda layer: isinstance(layer, nn.Conv2d) and nn.init.normal_(layer.weight))
optimizer = torch.optim.AdamW(net.parameters(), foreach=False)
loader = DataLoader(
    torch.randn(24, 2, 8, 8),
    batch_size=2,
    num_workers=args.workers,
    multiprocessing_context="fork",
)
# Train.
for step, batch in enumerate(loader):
    with torch.autograd.detect_anomaly():
        output, stride, dtype = net(batch)
        nn.functional.binary_cross_entropy(output, torch.ones(output.shape)).backward()
        anomaly = torch.is_anomaly_enabled()
    optimizer.step()
    gc.collect(0)
    if step % 10 == 9:
        torch.cuda.empty_cache()

seen = {
    "weights": [each.flatten().tolist() for each in net.parameters()],
    "step": (stride, dtype, anomaly, optimizer.param_groups[0]["fused"], "forward" in vars(net.blocks[0])),
    "loader": (loader.num_workers, loader.persistent_workers, loader.prefetch_factor),
    "process": (cv2.getNumThreads(), gc.get_freeze_count() > 0, torch.utils.deterministic.fill_uninitialized_memory),
    "switch": torch.backends.mkldnn.enabled,
}
"""
SETTINGS = {
    **dict.fromkeys(("anomaly_detection", "gc_collect", "empty_cache", "deterministic_fill"), "off"),
    **dict.fromkeys(("gc_freeze", "persistent_workers", "checkpointing"), "on"),
    **{"precision": "bf16", "memory_format": "channels_last", "optimizer": "fused", "set": {"mkldnn.enabled": False}},
    **{"workers": 1, "prefetch_factor": 3, "opencv_threads": 0},
}


def run_script(path, arguments):
    script_editor._is_editable = path.__eq__  # Else this file would pass for the script's main file.
    sys.argv = [path, *arguments]
    quick = torch._dynamo.lookup_backend("aot_eager")  # Inductor takes a minute.
    torch._TorchCompileInductorWrapper.__call__ = lambda _, graph, inputs, **options: quick(graph, inputs)
    return runpy.run_path(path, run_name="__main__").get("seen")


def patched(source, settings, arguments=()):
    """The edits, the patched source, and what the script saw with the settings applied from outside."""
    (path := Path("train.py").absolute()).write_text(source)
    watched = follow_loop(run_script, PLAN, settings, path=str(path), arguments=list(arguments))
    path.write_bytes(new_files(watched.edits).get(str(path), path.read_bytes()))
    return watched.edits, path.read_text(), watched.returned


def run_alone(edits, arguments=()):
    return in_new_process(run_script, str(Path("train.py").absolute()), new_arguments(list(arguments), edits.arguments))


def test_the_patched_script_has_every_setting_and_trains_the_same_weights():
    edits, text, outside = patched(WASTEFUL, SETTINGS, ["-j", "2"])
    assert (sorted(edits.settings), edits.left_out) == (sorted(SETTINGS), {})
    assert (seen := run_alone(edits, ["-j", "2"])) == outside
    assert seen["step"] == (1, torch.bfloat16, False, True, True) and seen["loader"] == (1, True, 3)
    assert seen["process"] == (1, True, False) and not seen["switch"]
    assert "empty_cache" not in text and "collect(0)" not in text and "step % 10" not in text
    assert "    num_workers=args.workers,\n" in text and "    persistent_workers=args.workers > 0,\n" in text
    assert "gc.freeze()  # later collections skip all that exists by now\n# Train.\n" in text


@pytest.mark.parametrize(
    ("header", "left", "arguments"),
    [
        ("nullcontext() if 0 else torch.autograd.detect_anomaly()", "nullcontext()", ["--debug"]),
        ("torch.autograd.set_detect_anomaly(True) if args.debug else nullcontext()", None, []),
    ],
)
def test_anomaly_detection_on_a_condition_gives_way_to_the_other_branch(header, left, arguments):
    source = f"""\
import argparse, torch
from contextlib import nullcontext
parser = argparse.ArgumentParser()
parser.add_argument("--debug", action="store_true")
args, net = parser.parse_args(), torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(net.parameters())
for _ in range(12):
    with {header}:
        net(torch.ones(1)).backward()
        seen = torch.is_anomaly_enabled()
    optimizer.step()
"""
    edits, text, _ = patched(source, {"anomaly_detection": "off"}, ["--debug"])
    assert (text, new_arguments(["--debug"], edits.arguments)) == (source.replace(header, left or header), arguments)
    assert run_alone(edits, ["--debug"]) is False


SMALL = """\
import torch
from torch.utils.data import DataLoader
def main():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3), torch.nn.Sigmoid())
    optimizer = torch.optim.SGD(model.parameters())
    for x in DataLoader(torch.ones(8, 2, 4, 4), num_workers=1, prefetch_factor=4, multiprocessing_context="fork"):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
    return model._compiled_call_impl is not None, loss.dtype
seen = main()
"""


def test_a_compiled_model_in_mixed_precision_and_a_loader_without_workers():
    edits, text, _ = patched(SMALL, {"compile": "on", "precision": "bf16", "workers": 0})
    assert run_alone(edits) == (True, torch.float32)
    assert "num_workers=0, prefetch_factor=None, multiprocessing_context=None" in text
    assert (
        '        with torch.autocast("cpu", dtype=torch.bfloat16):\n            loss = model(x).float().sum()' in text
    )


def test_an_option_that_reaches_the_loader_through_a_dict_is_given_as_an_argument():
    options = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
args = parser.parse_args()
options = {"num_workers": args.workers}
"""
    source = options + SMALL.replace("num_workers=1, prefetch_factor=4", "**options")
    edits, text, _ = patched(source, {"workers": 1})
    assert (text, new_arguments([], edits.arguments)) == (source, ["--workers", "1"])


def test_a_setting_overrides_the_dict_that_a_call_unpacks():
    source = SMALL.replace("num_workers=1, prefetch_factor=4", "**loading").replace(
        "parameters()", "parameters(), **sgd"
    )
    source = 'loading, sgd = {"num_workers": 1, "prefetch_factor": 4}, {"fused": False}\n' + source
    source = source.replace("model._compiled_call_impl is not None", 'optimizer.defaults["fused"]')
    edits, text, _ = patched(source, {"workers": 0, "optimizer": "fused"})
    assert not edits.left_out and run_alone(edits) == (True, torch.float32)
    assert '**{**loading, "num_workers": 0, "prefetch_factor": None}, multiprocessing_context=None' in text
    edits, text, _ = patched(source, {"persistent_workers": "on"})
    assert text == source and "may give a loader no workers" in edits.left_out["persistent_workers"]


def test_an_edit_that_could_do_harm_is_left_out():
    source = SMALL.replace("loss = model(x).sum()\n        loss.", "(loss := model(x).sum()).")
    source = source.replace("    return", "    x is None and torch.jit.trace(model.save_pretrained())\n    return")
    source = source.replace("num_workers=1", "num_workers=1 if model.training else 0")
    settings = {"precision": "bf16", "memory_format": "channels_last", "compile": "on", "persistent_workers": "on"}
    edits, text, _ = patched(source, settings | {"optimizer": "fused"})
    assert text == source.replace("parameters())", "parameters(), fused=True)")
    reasons = ["more than the forward pass", "saves", "traces or exports", "no workers"]
    assert all(reason in edits.left_out[name] for name, reason in zip(settings, reasons, strict=True))


CLIPPING = """\
import torch
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step, x in enumerate(torch.randn(24, 2, 4)):
    loss = model(x).square().mean()
    (loss / 2).backward()
    if step % 2:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
seen = model.weight.tolist()
"""


@pytest.mark.parametrize("source", [CLIPPING, CLIPPING.replace("    if step % 2:\n", "").replace(8 * " ", 4 * " ")])
def test_fp16_gets_a_scaler_that_unscales_before_clipping(source):
    edits, text, outside = patched(source, {"precision": "fp16"})
    assert "grad_scaler.scale(loss / 2).backward()" in text and run_alone(edits) == outside


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("    if step", "    norm = model.weight.grad.norm()\n    if step", "still adding up"),
        ("        optimizer.step", "        if loss.isnan(): continue\n        optimizer.step", "may leave out"),
        ("seen =", "optimizer.step()\nseen =", "one plain backward and step"),
    ],
)
def test_fp16_is_left_out_where_a_scaler_would_change_the_loop(old, new, reason):
    edits, text, _ = patched(source := CLIPPING.replace(old, new), {"precision": "fp16"})
    assert text == source and reason in edits.left_out["precision"]


def test_an_edit_uses_the_scripts_name_for_the_model_and_leaves_its_strings_alone():
    source = """\
import torch
from torch.nn import Linear, Sequential, Tanh
net = Sequential()
net.model = Sequential(Sequential(Linear(2, 2), Tanh()), Sequential(Linear(2, 2), Tanh()))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for _ in range(8):
    net(torch.ones(4, 2)).sum().backward()
    optimizer.step()
"""
    edits, text, _ = patched(source, {"checkpointing": "on"})
    assert "net.get_submodule, ['model.0', 'model.1']" in text
    run_alone(edits)


EAGER = """\
import torch, transformers
sizes = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
config = transformers.AutoConfig.for_model("llama", **sizes)
torch.manual_seed(0)
model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
optimizer, tokens = torch.optim.SGD(model.parameters()), torch.randint(9, (2, 4))
for _ in range(8):
    (loss := model(tokens, labels=tokens).loss).backward()
    optimizer.step()
seen = model.config._attn_implementation, loss.item()
"""


@pytest.mark.slow
def test_a_hugging_face_model_leaves_eager_attention_by_its_own_option():
    edits, text, outside = patched(EAGER, {"attention": "sdpa"})
    assert text == EAGER.replace('"eager"', '"sdpa"') and run_alone(edits) == outside and outside[0] == "sdpa"


@pytest.mark.slow
def test_hugging_faces_trainer_gets_its_own_options():
    source = EAGER.partition("optimizer, tokens")[0].replace(', attn_implementation="eager"', "")
    source = source.replace("**sizes)", '**sizes, **{"attn_implementation": "eager"})')
    source += """\
arguments = transformers.TrainingArguments("out", max_steps=8, optim="adamw_torch", use_cpu=True, save_strategy="no")
rows = [dict.fromkeys(("input_ids", "labels"), torch.arange(4))] * 64
(trainer := transformers.Trainer(model, arguments, train_dataset=rows)).train()
seen = model.config._attn_implementation, trainer.optimizer.defaults["fused"], trainer.accelerator.mixed_precision
"""
    edits, text, _ = patched(source, {"attention": "sdpa", "optimizer": "fused", "precision": "bf16"})
    assert 'model.set_attn_implementation("sdpa")' in text and "bf16=True" in text
    assert run_alone(edits) == ("sdpa", True, "bf16")


@pytest.mark.slow
def test_eager_attention_stays_where_the_kernel_would_compute_something_else():
    source = EAGER.replace('"llama"', '"gemma2", num_key_value_heads=2')
    _, text, outside = patched(source, {"attention": "sdpa"})
    assert (text, outside[0]) == (source, "eager")


@pytest.mark.slow
def test_lightning_gets_its_own_options():
    source = """\
import lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        seen.add((torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled()))
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
seen = set()
trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, detect_anomaly=True)
trainer.fit(Module(), torch.utils.data.DataLoader(torch.ones(40, 4), 4))
"""
    edits, text, _ = patched(source, {"precision": "bf16", "anomaly_detection": "off", "optimizer": "fused"})
    assert 'detect_anomaly=False, precision="bf16-mixed")' in text and "fused=True" in text
    assert run_alone(edits) == {(True, False)}
