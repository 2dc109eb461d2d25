"""Python runs this before a script. It starts the hooks, and then gets out of the way."""

import ast
import os
import sys
from importlib import import_module, machinery, util


def _start() -> None:
    given = ast.literal_eval(os.environ.pop("PROFKIT_WATCH"))
    descriptor = given.pop("descriptor", None)
    sys.path.remove(os.path.dirname(__file__))
    if "redirect" in given:  # The Pythons that a trial starts must have their writes redirected too.
        os.environ["PROFKIT_WATCH"] = repr(given)
    elif given["path"] is None:
        os.environ.pop("PYTHONPATH")
    else:
        os.environ["PYTHONPATH"] = given["path"]
    if spec := machinery.PathFinder.find_spec("sitecustomize"):
        sys.modules["sitecustomize"] = theirs = util.module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(theirs)

    before = set(sys.modules)
    sys.path.append(os.path.normpath(os.path.realpath(__file__) + "/../../../.."))
    if "redirect" in given:
        import_module("profiler_kit.runtime.sandbox.libraries").protect(**given["redirect"])
    if descriptor is not None:
        import_module("profiler_kit.runtime.drivers.script").begin(descriptor)
    sys.path.pop()
    # The script must get its own `statistics.py`, not the one that we have imported.
    for name in set(sys.modules) - before:
        top = os.path.join(given["home"], name.partition(".")[0])
        if not name.startswith("profiler_kit") and any(map(os.path.isfile, (f"{top}.py", f"{top}/__init__.py"))):
            del sys.modules[name]


if "PROFKIT_WATCH" in os.environ:
    _start()
