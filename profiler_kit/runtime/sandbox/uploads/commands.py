"""Hold back the uploads of command-line programs, with a wrapper for each at the front of a trial's PATH."""

import os
import re
import shlex
import shutil
import signal
import sys
from itertools import pairwise
from pathlib import Path

from profiler_kit.core.errors import ProfkitError
from profiler_kit.runtime.sandbox.uploads import record

PROGRAMS = ("aws", "curl", "gcloud", "git", "gsutil")

_BUCKET = ("s3://", "gs://")
_COPYING, _CHANGING = ("cp", "sync", "rsync"), ("mv", "rm", "mb", "rb", "compose")
_S3API_WRITE = re.compile(r"(put|delete|copy|create|upload|complete|abort|rename)-[a-z-]+")
_GIT_OPTIONS_WITH_VALUE = ("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env")
_CURL_FLAGS = "-[#0-9aBfgGiIjJkLlnNOpqRsSvZ]*"
"""Those of its short options that take no value, and so may come before another in one word."""
_CURL_WRITE = re.compile(rf"{_CURL_FLAGS}T|--upload-file|({_CURL_FLAGS}X|--request) ?(PUT|PATCH|DELETE)\b")


def wrap(folder: Path) -> str:
    """Write the wrappers. Gives the PATH that leads to them."""
    (wrappers := folder / "bin").mkdir()
    package = str(Path(__file__).parents[4])
    code = f"import sys; sys.path.append({package!r}); from {__name__} import main; main(*sys.argv[1:])"
    for name in PROGRAMS:
        if program := shutil.which(name):
            command = shlex.join([sys.executable, "-ISB", "-c", code, str(folder), os.path.abspath(program)])
            (wrapper := wrappers / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            wrapper.chmod(0o755)
            if not os.access(wrapper, os.X_OK):
                raise ProfkitError(
                    f"profkit cannot keep {name} from uploading, since no program may run from the temporary folder.",
                    "Set TMPDIR to another folder, or give --allow-uploads if the script uploads nothing.",
                )
    return os.pathsep.join([str(wrappers), *os.get_exec_path()])


def main(folder: str, program: str, *arguments: str) -> None:
    if not (write := write_of(os.path.basename(program), list(arguments))):
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the program would inherit that.
            signal.signal(number, signal.SIG_DFL)
        # The program may be a wrapper too, which looks for the next of its name.
        os.environ["PATH"] = os.pathsep.join(each for each in os.get_exec_path() if each != f"{folder}/bin")
        os.execv(program, [program, *arguments])
    record.note(folder, *write)
    while "-" in arguments and not os.isatty(0) and os.read(0, 1 << 20):  # Or the script would write to a broken pipe.
        pass


def write_of(program: str, arguments: list[str]) -> tuple[str, str] | None:
    """What a command would do to a remote store, and at which address. None if it only reads."""
    if program == "git":
        words = [
            word
            for before, word in pairwise(["", *arguments])
            if not word.startswith("-") and before not in _GIT_OPTIONS_WITH_VALUE
        ]
        return ("git push", "") if words[:1] == ["push"] or words[:2] == ["lfs", "push"] else None
    if program == "curl":
        url = next((word for word in arguments if re.match(r"\w+://", word)), "")
        writes = any(_CURL_WRITE.match(f"{word} {after}") for word, after in pairwise([*arguments, ""]))
        return ("curl", url) if writes and not any(x.endswith("/latest/api/token") for x in arguments) else None
    if "s3api" in arguments[:-1] and _S3API_WRITE.fullmatch(verb := arguments[arguments.index("s3api") + 1]):
        return f"aws s3api {verb}", ""
    verb = next((word for word in arguments if word in _COPYING + _CHANGING), "")
    rest = arguments[arguments.index(verb) + 1 :] if verb else []
    if not (places := [place for place, word in enumerate(rest) if word.startswith(_BUCKET)]):
        return None
    # An option's value cannot be told from a path. A copy is a download if its bucket is surely not the last path.
    is_path = [word in ("-", "-I") or not word.startswith("-") for word in rest]
    last = places[-1]
    downloads = verb in _COPYING and (is_path[last + 1 : last + 2] == [True] or not any(is_path[:last]))
    return None if downloads else (f"{program} {verb}", rest[last])
