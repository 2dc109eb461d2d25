"""Hold back the uploads of libraries that have an HTTP client of their own in native code."""

import ctypes
import gc
import inspect
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from wrapt import wrap_function_wrapper

from profiler_kit.runtime.sandbox.guards import Function, Guards
from profiler_kit.runtime.sandbox.uploads import record

_ARROW_STORES = ("s3", "gcs", "abfs", "hdfs")
_ARROW_SCHEMES = ("s3://", "gs://", "gcs://", "abfs://", "abfss://", "hdfs://", "viewfs://")
_ARROW_WRITES = (
    "open_output_stream", "open_append_stream", "create_dir", "delete_dir", "delete_dir_contents", "delete_file",
    "move", "copy_file",
)  # fmt: skip


def guards(folder: str) -> Guards:
    return {
        "hf_xet": partial(_xet, folder),
        "pyarrow.fs": partial(_arrow_file_systems, folder),
        "pyarrow.dataset": partial(_arrow_function, folder, "write_dataset", "base_dir", "filesystem"),
    }


def _xet(folder: str, xet: ModuleType) -> None:
    """The stand-in keeps a commit's files away from Xet. What is left, such as a bucket's upload, has to fail."""

    def refuse(*_: Any, **__: Any) -> None:
        record.note(folder, "an upload to Xet", "")
        raise PermissionError("A profkit trial may not upload. See --allow-uploads.")

    owners = filter(None, (xet, getattr(xet, "XetSession", None)))
    uploads = [(owner, name) for owner in owners for name in dir(owner) if "upload" in name]
    if not uploads:
        raise LookupError("it has no function that is named for uploading")
    for owner, name in uploads:
        setattr(owner, name, refuse)


def _is_remote(file_system: Any) -> bool:
    while hasattr(file_system, "base_fs"):
        file_system = file_system.base_fs
    if isinstance(file_system, str):
        return file_system.startswith(_ARROW_SCHEMES)
    return getattr(file_system, "type_name", None) in _ARROW_STORES


def _arrow_file_systems(folder: str, fs: ModuleType) -> None:
    def guarded(name: str, original: Function) -> Function:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if not _is_remote(self):
                return original(self, *args, **kwargs)
            record.note(folder, f"Arrow's {name}", str(args[0] if args else kwargs.get("path", "")))
            return import_module("pyarrow").MockOutputStream() if name.startswith("open_") else None

        return method

    # A native class refuses `setattr`, and `from_uri` would make no instance of a subclass of ours.
    (methods,) = gc.get_referents(vars(fs.FileSystem))
    methods |= {name: guarded(name, methods[name]) for name in _ARROW_WRITES}
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(fs.FileSystem))
    _arrow_function(folder, "copy_files", "destination", "destination_filesystem", fs)


def _arrow_function(folder: str, name: str, path: str, file_system: str, module: ModuleType) -> None:
    """For a function that writes in native code. `path` and `file_system` name its parameters."""
    signature = inspect.signature(getattr(module, name))
    if missing := {path, file_system} - signature.parameters.keys():
        raise LookupError(f"{name} has no parameter {missing.pop()}")

    def write(original: Function, _: Any, args: Any, kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        if _is_remote(given.get(file_system) or given[path]):
            return record.note(folder, f"Arrow's {name}", str(given[path]))
        return original(*args, **kwargs)

    wrap_function_wrapper(module, name, write)
