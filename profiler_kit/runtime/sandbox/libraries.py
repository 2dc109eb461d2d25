"""Redirect a trial's Python, and where there is no supervisor, the usual libraries that open files without its help."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from profiler_kit.runtime.sandbox.copies import Copies
from profiler_kit.runtime.sandbox.guards import wrap_if_present
from profiler_kit.runtime.sandbox.redirect import Redirect

Function = Callable[..., Any]

# A module, its function, the place and the name of the path among the arguments, and what it does to the file.
_NATIVE = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer", "replace"),
    ("torch.serialization", "load", 0, "f", "read"),
    ("torch.jit._script", "RecursiveScriptModule.save", 1, "f", "replace"),
    ("torch.jit._serialization", "load", 0, "f", "read"),
    ("safetensors", "serialize_file", 1, "filename", "replace"),
    ("safetensors", "safe_open", 0, "filename", "read"),
    ("sqlite3.dbapi2", "connect", 0, "database", "change"),
    ("h5py._hl.files", "make_fid", 0, "name", "by mode"),
    ("cv2", "imwrite", 0, "filename", "replace"),
    ("cv2", "imread", 0, "filename", "read"),
    ("tensorboard.summary.writer.event_file_writer", "EventFileWriter.__init__", 1, "logdir", "fill"),
    ("tensorflow.python.ops.summary_ops_v2", "create_file_writer_v2", 0, "logdir", "fill"),
)


def protect(places: dict[str, Any], supervised: bool, reads_too: bool) -> None:
    """`reads_too` is whether a supervisor also sees what native code opens for reading."""
    redirect = Redirect(Copies(**places), supervised=supervised)
    redirect.install()
    for module, name, place, keyword, does in _NATIVE:
        if not supervised or (does == "read" and not reads_too):
            wrap_if_present(module, name, partial(_with_path_redirected, redirect, place, keyword, does))
    wrap_if_present("subprocess", "Popen.__init__", partial(_with_child_redirected, redirect, dict(os.environ)))


def _with_child_redirected(
    redirect: Redirect, ours: dict[str, str], original: Function, _: Any, args: Any, kwargs: Any
) -> Any:
    """A child may be given a folder that the trial has made, or an environment without our variables."""
    if kwargs.get("cwd") is not None:
        kwargs = kwargs | {"cwd": redirect.files.for_reading(redirect.absolute(kwargs["cwd"] or "."))}
    env = os.environ if kwargs.get("env") is None else kwargs["env"]
    site, paths = ours["PYTHONPATH"].partition(os.pathsep)[0], env.get("PYTHONPATH", "").split(os.pathsep)
    if site not in paths and all(isinstance(name, str) for name in env):
        added = {"PROFKIT_WATCH": ours["PROFKIT_WATCH"], "PYTHONPATH": os.pathsep.join(filter(None, [site, *paths]))}
        kwargs = kwargs | {"env": {**env, **added}}
    return original(*args, **kwargs)


def _with_path_redirected(
    redirect: Redirect, place: int, keyword: str, does: str, original: Function, owner: Any, args: Any, kwargs: Any
) -> Any:
    place -= owner is not None  # wrapt gives a method's instance apart.
    path = args[place] if len(args) > place else kwargs.get(keyword)
    if does == "read" and redirect.untouched(path):
        return original(*args, **kwargs)
    if not isinstance(path, str | bytes | os.PathLike) or os.fsdecode(path).startswith((":memory:", "file:")):
        return original(*args, **kwargs)
    if not os.fspath(path) or "://" in os.fsdecode(path):
        return original(*args, **kwargs)
    if does == "by mode":
        does = {"r": "read", "w": "replace"}.get(args[1], "change")
    files, absolute = redirect.files, redirect.absolute(path)
    if keyword == "database" and os.path.exists(log := f"{absolute}-wal"):
        files.for_writing(log)  # It may hold rows that the database's own file does not have yet.
    if does == "fill":
        os.makedirs(path, exist_ok=True)
    new: Any = files.for_reading(absolute) if does == "read" else files.for_writing(absolute, keep=does == "change")
    new = os.fsencode(new) if isinstance(path, bytes) else new
    if len(args) > place:
        return original(*args[:place], new, *args[place + 1 :], **kwargs)
    return original(*args, **kwargs | {keyword: new})
