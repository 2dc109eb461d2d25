"""Notice kernels that bypass torch's operators, such as Triton's or those of a pybind extension.

Such a kernel writes its result into a tensor from `torch.empty`. So an operator then reads memory that none has filled.
"""

import os
import weakref
from typing import Any

import torch
from torch import Tensor

from profiler_kit.runtime import functions
from profiler_kit.runtime.backends.pytorch import nest
from profiler_kit.runtime.backends.pytorch.dispatch import name_of

_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_NOT_CALLERS = (functions.OURS, os.path.dirname(torch.__file__) + os.sep)


class ForeignKernels:
    def __init__(self) -> None:
        self._unfilled: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        """For each storage, the line that made it."""

    def note_output(self, func: Any, output: Any) -> None:
        # torch itself fills some tensors of integers directly, such as a packed sequence's lengths.
        if name_of(func) in _EMPTY and _is_plain(output) and nest.floating(output):
            caller = next((x for x in functions.frames() if not x.f_code.co_filename.startswith(_NOT_CALLERS)), None)
            if caller:
                self._unfilled[output.untyped_storage()] = functions.place(caller.f_code.co_filename, caller.f_lineno)

    def read_by(self, func: Any, args: Any, kwargs: dict[str, Any]) -> set[str]:
        """The kernels whose results this operator reads, each named by the line that made room for its result."""
        name, schema = name_of(func), getattr(func, "_schema", None)
        reads_only_shapes = name.startswith(("new_", "sym_", "is_")) or name.endswith("_like")
        if not self._unfilled or not schema or func.is_view or reads_only_shapes or func.namespace == "prim":
            return set()
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        places = set()
        for argument in schema.arguments:
            # Collectives do not declare what they write.
            is_written = func.namespace != "aten" or (argument.alias_info and argument.alias_info.is_write)
            for tensor in filter(_is_plain, nest.tensors(given.get(argument.name))):
                if (place := self._unfilled.pop(tensor.untyped_storage(), None)) and not is_written:
                    places.add(f"a custom kernel ({place})")
        return places


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
