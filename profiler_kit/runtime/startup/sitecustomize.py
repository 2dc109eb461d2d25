"""Python runs this before a script. It starts the hooks, and then gets out of the way."""

import ast
import os
import sys
from importlib import import_module, machinery, util

# Any Python that a trial starts reads this file, so it keeps to Python 3.6: a syntax error would stop nothing.


def _start() -> None:
    given = ast.literal_eval(os.environ.pop("PROFKIT_WATCH"))
    descriptor = given.pop("descriptor", None)
    sys.path.remove(os.path.dirname(__file__))
    if "redirect" in given:  # The Pythons that a trial starts must have their writes redirected too.
        given.setdefault("script_pid", os.getpid())
        os.environ["PROFKIT_WATCH"] = repr(given)
    elif given["path"] is None:
        os.environ.pop("PYTHONPATH")
    else:
        os.environ["PYTHONPATH"] = given["path"]
    try:
        _run_users_sitecustomize()
    finally:  # Python prints its error and starts the script all the same.
        _install(given, descriptor)


def _run_users_sitecustomize() -> None:
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec:
        sys.modules["sitecustomize"] = theirs = util.module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(theirs)


def _start_trial(given: dict, descriptor: "int | None") -> None:
    def refuse(message: str) -> None:
        """End the trial, from whichever of its processes. The worker reports the message."""
        try:
            with open(given["refusal"], "a", errors="replace") as file:
                file.write(f"The trial was stopped: {' '.join(message.split())}\n")
            os.kill(given["script_pid"], import_module("signal").SIGKILL)
        finally:
            os._exit(2)

    sys.path.append(given["wrapt"])  # A child may be the Python of another environment.
    try:
        import_module("profiler_kit.runtime.sandbox.libraries").protect(**given["redirect"])
        import_module("profiler_kit.runtime.sandbox.remote").protect(refuse, **given["remote"])
        _follow(descriptor)
    except Exception as error:
        hint = " Start that program with Python 3.11 or later." if sys.version_info[1] < 11 else ""
        refuse(f"profkit cannot install its guards in {sys.executable} ({type(error).__name__}: {error}).{hint}")
    sys.path.pop()


def _follow(descriptor: "int | None") -> None:
    if descriptor is not None:
        import_module("profiler_kit.runtime.drivers.script").begin(descriptor)


def _install(given: dict, descriptor: "int | None") -> None:
    before = set(sys.modules)
    sys.path.append(os.path.normpath(os.path.realpath(__file__) + "/../../../.."))
    if "redirect" in given:
        _start_trial(given, descriptor)
    else:
        try:
            _follow(descriptor)
        except Exception as error:  # Real training goes on without us.
            sys.stderr.write(f"warning: profkit cannot follow this script: {type(error).__name__}: {error}\n")
    sys.path.pop()
    # The script must get its own `statistics.py`, not the one that we have imported.
    for name in set(sys.modules) - before:
        top = os.path.join(given["home"], name.partition(".")[0])
        if not name.startswith("profiler_kit") and any(map(os.path.isfile, (f"{top}.py", f"{top}/__init__.py"))):
            del sys.modules[name]


if "PROFKIT_WATCH" in os.environ:
    _start()
