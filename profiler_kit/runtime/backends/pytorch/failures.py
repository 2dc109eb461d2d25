"""Tell running out of memory and unsupported settings from faults in the model."""

import re
import traceback

import torch

from profiler_kit.core.config import Config
from profiler_kit.core.measurement import Status
from profiler_kit.runtime import functions

_OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|out of memory|not enough memory|std::bad_alloc|_STATUS_ALLOC_FAILED", re.IGNORECASE
)
_NO_ALGORITHM = re.compile(r"unable to find (an engine|a valid cuDNN algorithm)", re.IGNORECASE)
_NO_KERNEL = re.compile(
    r"not implemented for '|does not have a deterministic implementation|DNNL does not support|"
    "could not create a primitive"
)


def explain(error: BaseException, config: Config) -> tuple[Status, str] | None:
    text = str(error)
    first_line = text.strip().partition("\n")[0]
    from_torch = isinstance(error, RuntimeError)
    smaller = "Try a smaller batch." if config.script else "Try a smaller --batch-size."
    if isinstance(error, torch.OutOfMemoryError) or (from_torch and _OUT_OF_MEMORY.search(text)):
        size = re.search(r"(?i)tried to allocate ([\d.]+ \w+)", text)
        asked = f" while allocating {size[1]}" if size else ""
        return "out_of_memory", f"Out of memory{asked}. {smaller}"
    if from_torch and _NO_ALGORITHM.search(text):
        said = "cuDNN found no algorithm for a convolution, which most often means that memory ran out."
        return "out_of_memory", f"{said} {smaller}"
    if not from_torch:
        return None
    if config.ranks > 1 and "Expected to have finished reduction" in text:
        return "unsupported", "Some parameters get no gradient, which DistributedDataParallel refuses. Freeze them."
    if config.compile != "off" and ("InvalidCxxCompiler" in text or "TritonMissing" in type(error).__name__):
        return "unsupported", "torch.compile found no working compiler. `profkit doctor` says what is missing."
    if config.memory_format == "mkldnn" and re.search("mkldnn|opaque|onednn|not supported yet", text, re.IGNORECASE):
        operator = re.search(r"aten::[\w.]+", text)
        reason = f"{operator[0]} has no such kernel" if operator else text.strip().splitlines()[-1]
        where = _innermost_module(error)
        return "unsupported", f"{where} cannot run in the mkldnn layout ({reason}). Try channels_last."
    if config.memory_format == "channels_last" and "view size is not compatible" in text:
        return "unsupported", f"The model calls .view() on a channels_last tensor{_where(error)}. Use .reshape() there."
    if config.sharding == "fsdp" and "does not have a sharding strategy" in text:
        return "unsupported", f"FSDP cannot run this step: {first_line}"
    if config.checkpointing == "on" and re.search("torch.utils.checkpoint|modified by an inplace operation", text):
        return "unsupported", "A block changes its input, or differs when it runs again, so it cannot be recomputed."
    if not config.is_reference and _NO_KERNEL.search(text):
        return "unsupported", f"torch has no kernel for this config: {first_line}"
    return None


def _where(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return f", at {functions.place(*frames[-1])}" if frames and not frames[-1][0].startswith(functions.OURS) else ""


def _innermost_module(error: BaseException) -> str:
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    modules = [owner for owner in owners if isinstance(owner, torch.nn.Module)]
    return f"This model's {type(modules[-1]).__name__}" if modules else "This model"
