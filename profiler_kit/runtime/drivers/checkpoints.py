"""Mark the time in which a script saves a checkpoint. It stays in its step, and is a part of the run of its own."""

import io
import os
import threading
from functools import partial, reduce
from types import FunctionType
from typing import Any

from wrapt import register_post_import_hook

from profiler_kit.core.measurement import DATA
from profiler_kit.core.wall_time import CHECKPOINTS
from profiler_kit.runtime import faults, functions
from profiler_kit.runtime.clock import Call, is_saving
from profiler_kit.runtime.drivers.user_loop import UserLoop

# A trainer's own function is here too, since it first gathers the state from the device and the other ranks.
_SAVERS = {
    "torch": "save jit.save jit.ScriptModule.save jit.RecursiveScriptModule.save",
    "torch.distributed.checkpoint": "save async_save",
    "safetensors.torch": "save_file save_model",
    "safetensors.numpy": "save_file",
    "transformers.modeling_utils": "PreTrainedModel.save_pretrained",
    "transformers.trainer": "Trainer.save_model Trainer._save_checkpoint",
    "transformers.trainer_callback": "CallbackHandler.on_save",
    "accelerate.accelerator": "Accelerator.save_state Accelerator.save_model",
    "lightning.fabric.fabric": "Fabric.save",
    "lightning.pytorch.trainer.trainer": "Trainer.save_checkpoint",
    "pytorch_lightning.trainer.trainer": "Trainer.save_checkpoint",
    "keras": "saving.save_model saving.save_weights",
    "paddle": "save jit.save",
}


def follow_checkpoints(loop: UserLoop) -> None:
    """Call it after the first step. While a framework is imported, a module that imports it may be half made."""
    pid = os.getpid()

    def saving(original: faults.Function, *args: Any, **kwargs: Any) -> Any:
        phase = loop.clock.phase
        is_loops = os.getpid() == pid and threading.current_thread() is threading.main_thread()
        # Pickling a tensor saves it to memory, and a dataset may write a cache.
        if not is_loops or is_saving(phase) or phase == DATA or any(type(each) is io.BytesIO for each in args):
            return original(*args, **kwargs)
        try:
            with loop.clock.within(Call(phase, CHECKPOINTS, None)):
                loop.report()
                return original(*args, **kwargs)
        finally:
            loop.report()

    def install(names: str, module: Any) -> None:
        for name in names.split():
            function = reduce(lambda owner, attribute: getattr(owner, attribute, None), name.split("."), module)
            # In place, since the script may have imported it by name, or may pickle it for another process.
            if isinstance(function, FunctionType):
                functions.intercept(function, saving)

    for module, names in _SAVERS.items():
        register_post_import_hook(faults.guarded(partial(install, names)), module)
