"""The options of Lightning's and Hugging Face's trainers that do just what one of our settings did.

Where an option does more or less than that, the recipe keeps the lines of a plain loop.
"""

import linecache
import re
from collections.abc import Collection

from profiler_kit.core.config import Config
from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch import replicas
from profiler_kit.runtime.backends.pytorch.hooks.models import Model

LIGHTNING = {"lightning", "pytorch_lightning"}
CLIPPING_LINE = "optimizer._step_supports_amp_scaling = False"
"""Without it, Lightning refuses to clip a fused optimizer's gradients in mixed precision."""

_LOADER_OPTIONS = {"persistent_workers": False, "prefetch_factor": None}


def lightning(config: Config) -> dict[str, str]:
    return {"precision": f'precision="{config.precision.lstrip("fp")}-mixed"'} if _takes_precision(config) else {}


def hugging_face(config: Config, model: Model, made: Collection[str], dropped: Collection[str]) -> dict[str, str]:
    """`made` names the classes of the optimizer and loaders that the trainer has made from its own options.

    `torch_compile=True` is never given, since it also turns TF32 on.
    """
    module, options = model.module(), {}
    if _takes_precision(config) and not replicas.replicated_in(module):  # The trainer leaves that one in float32.
        options["precision"] = f"{config.precision}=True"
    if "AdamW" in made:
        options["optimizer"] = 'optim="adamw_torch_fused"'
    if getattr(getattr(module, "module", module), "supports_gradient_checkpointing", False):
        options["checkpointing"] = "gradient_checkpointing=True"
    if "DataLoader" in made:
        others = (f", dataloader_{name}={value}" for name, value in _LOADER_OPTIONS.items() if name in dropped)
        options["workers"] = f"dataloader_num_workers={config.workers}{''.join(others)}"
    return options


def fused_lines(model: Model) -> list[str]:
    """For an optimizer other than AdamW that Hugging Face's trainer makes."""
    return [
        f"# {find('Trainer', model)}, where args are its TrainingArguments",
        "kind, options = Trainer.get_optimizer_cls_and_kwargs(args)",
        'Trainer(..., optimizer_cls_and_kwargs=(kind, options | {"fused": True}))',
    ]


def _takes_precision(config: Config) -> bool:
    """On a CPU, neither trainer runs fp16 when it is asked to."""
    return not (config.precision == "fp16" and config.device == "cpu")


def find(call: str, model: Model) -> str:
    """Where the file that starts the training calls this."""
    for file in model.user_files:
        for number, line in enumerate(linecache.getlines(file), 1):
            if re.search(rf"^[^#]*{call}\(", line):
                return functions.place(file, number)
    return f"in your {call}"
