"""Every Python below the user's command runs this first. It loads the hooks once a framework is imported."""

import ast
import atexit
import os
import sys
from importlib import import_module, machinery, util

# Any Python that the command starts reads this file, so it keeps to Python 3.6: a syntax error would stop nothing.

TYPE_CHECKING = False  # Importing `typing` would cost every Python more than the rest of this file.
if TYPE_CHECKING:
    from typing import Any

_FRAMEWORKS = ("torch", "keras", "paddle")


class _Startup:
    def __init__(self, given: dict) -> None:
        self._given, self._path = given, list(sys.path)
        self._script: "Any" = None  # noqa: UP037
        self._has_begun = False
        self._waiting = set(_FRAMEWORKS)
        program = getattr(sys, "argv", [""])[0]
        self._home = "." if program in ("", "-m", "-c") else os.path.dirname(os.path.realpath(program))

    def install(self) -> None:
        if "redirect" in self._given:
            self._with_our_imports(self._guard_trial)
            atexit.register(self._report_error)
        sys.meta_path.insert(0, self)
        if self._given["at_once"]:
            self._with_our_imports(self._begin)
        for name in [name for name in _FRAMEWORKS if name in sys.modules]:
            self.imported(sys.modules[name])

    def find_spec(self, name: str, *_: object, **__: object) -> "Any":
        if name not in self._waiting:
            return None
        self._waiting.remove(name)
        try:
            spec: Any = util.find_spec(name)
        finally:
            self._waiting.add(name)  # A library may only be asking whether it is installed.
        if spec and spec.origin and spec.loader:
            spec.loader = _NotifyingLoader(spec.loader, self)
        return spec

    def imported(self, framework: "Any") -> None:
        self._waiting.discard(framework.__name__)
        if not self._has_begun:
            self._with_our_imports(self._begin)
        if self._script:
            self._script.follow(framework)

    def _begin(self) -> None:
        self._has_begun = True
        try:
            self._script = import_module("profiler_kit.runtime.drivers.script").ScriptFollower(self._given["address"])
        except Exception as error:
            said = f"profkit cannot follow {sys.executable} ({type(error).__name__}: {error})."
            if "redirect" in self._given:
                self._refuse(said)
            sys.stderr.write(f"warning: {said} It runs as it is written.\n")

    def _report_error(self) -> None:
        """A trial that fails before it imports a framework."""
        if not self._has_begun and hasattr(sys, "last_value") and sys.executable == self._given["python"]:
            self._with_our_imports(self._begin)
            self._script.finish()

    def _guard_trial(self) -> None:
        try:
            import_module("profiler_kit.runtime.sandbox.libraries").protect(**self._given["redirect"])
            import_module("profiler_kit.runtime.sandbox.remote_guards").protect(self._refuse, **self._given["remote"])
            import_module("profiler_kit.runtime.drivers.seeds").seed_all(self._given["seed"])
            if "PROFKIT_LINES" in os.environ:
                import_module("profiler_kit.runtime.drivers.line_log").follow(os.environ["PROFKIT_LINES"])
        except Exception as error:
            self._refuse(f"profkit cannot install its guards in {sys.executable} ({type(error).__name__}: {error}).")

    def _refuse(self, message: str) -> None:
        """End the trial, from whichever of its processes. The worker reports the message."""
        hint = " Start that program with Python 3.11 or later." if sys.version_info[1] < 11 else ""
        try:
            with open(self._given["refusal"], "a", errors="replace") as file:
                file.write(f"The trial was stopped: {' '.join(message.split())}{hint}\n")
            os.kill(self._given["script_pid"], import_module("signal").SIGKILL)
        finally:
            os._exit(2)

    def _with_our_imports(self, work: "Any") -> None:
        """The script must get its own `statistics.py`, and we Python's. Its Python may be another environment's."""
        path, homes = list(sys.path), [self._home, *(each or "." for each in sys.path if each not in self._path)]

        def is_scripts(name: str) -> bool:
            tops = [os.path.join(str(home), name.partition(".")[0]) for home in homes]
            files = (file for top in tops for file in (f"{top}.py", f"{top}/__init__.py"))
            return not name.startswith("profiler_kit") and any(map(os.path.isfile, files))

        standard = getattr(sys, "stdlib_module_names", ())
        theirs = {name: sys.modules.pop(name) for name in list(sys.modules) if name in standard and is_scripts(name)}
        before, sys.path[:] = set(sys.modules), [*self._path, *self._given["packages"]]
        try:
            work()
        finally:
            sys.path[:] = path
            for name in filter(is_scripts, set(sys.modules) - before):
                del sys.modules[name]
            sys.modules.update(theirs)


class _NotifyingLoader:
    """Stands in for a framework's loader, to tell when its import is over."""

    def __init__(self, loader: "Any", startup: _Startup) -> None:
        self._loader, self._startup = loader, startup

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._startup.imported(module)


def _run_users_sitecustomize() -> None:
    spec = machinery.PathFinder.find_spec("sitecustomize")
    if spec:
        sys.modules["sitecustomize"] = theirs = util.module_from_spec(spec)
        if spec.loader:
            spec.loader.exec_module(theirs)


sys.path.remove(os.path.dirname(__file__))
try:
    _run_users_sitecustomize()
finally:  # Python prints its error and starts the script all the same.
    if "PROFKIT_WATCH" in os.environ:
        _given = ast.literal_eval(os.environ["PROFKIT_WATCH"])
        if "redirect" in _given:
            _given.setdefault("script_pid", os.getpid())
            os.environ["PROFKIT_WATCH"] = repr(_given)
        _Startup(_given).install()
