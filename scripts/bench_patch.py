"""Does `tune`'s patch apply to public scripts, and give the speed-up that it promised when they run without profkit?

The scripts are kept outside the project, in a folder with a `scripts.toml` that has a table for each:

    [dcgan]                          # its folder, which is copied, so keep large data outside it
    command = "main.py --dataset fake"
    options = "--compile off"        # for `profkit tune`
    env = { PYTHONPATH = "/path" }
    cd = "dcgan"                     # a folder within it, for a script that reads ../data
    cycle = 1                        # the calls of backward after which the loop's work repeats

Choose arguments with which the first epoch outlasts the timing. Everything runs with no network but loopback.
"""

import argparse
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

from bench_common import PROFKIT, print_machine, ratio

import profiler_kit
from profiler_kit.analysis.intervals import paired
from profiler_kit.core import allocators
from profiler_kit.core.edits import new_arguments
from profiler_kit.core.search import label

ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]

# It knows nothing of profkit. It times whole cycles from one backward to a later one, after a third as long a warm-up.
STOPWATCH = """
import os, runpy, sys, time, torch
out, seconds, cycle, *sys.argv = sys.argv[1:]
backward, calls, times = torch.autograd.backward, 0, []

def timed(*args, **kwargs):
    global calls
    backward(*args, **kwargs)
    if (calls := calls + 1) % int(cycle):
        return
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    times.append(time.perf_counter())
    first = next((at for at, each in enumerate(times) if at >= 3 and each - times[0] > float(seconds) / 3), None)
    if first and times[-1] - times[first] > float(seconds):
        with open(out, "w") as file:
            file.write(str((times[-1] - times[first]) / (len(times) - 1 - first)))
        os._exit(0)

torch.autograd.backward = timed
sys.path[0] = os.path.dirname(os.path.abspath(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Missed(Exception):
    """Why a script has no figures."""


def execute(command: list[str], folder: Path, env: dict[str, str]) -> None:
    with (log := folder.parent / "log.txt").open("a") as file:
        done = subprocess.run([*ISOLATED, *command], cwd=folder, env=os.environ | env, stdout=file, stderr=file)
    if done.returncode:
        raise Missed(f"{Path(command[0]).name} exited with {done.returncode}: see {log}")


def bare_s(words: list[str], folder: Path, env: dict[str, str], seconds: float, cycle: int) -> float:
    (out := folder.parent / "step.json").unlink(missing_ok=True)
    execute([sys.executable, "-c", STOPWATCH, str(out), str(seconds), str(cycle), *words], folder, env)
    if not out.exists():
        raise Missed("the script ended before it was timed")
    return float(json.loads(out.read_text()))


def row(source: Path, script: dict[str, Any], work: Path, options: argparse.Namespace) -> str:
    copies = (shutil.copytree(source, work / name, symlinks=True) for name in ("original", "patched"))
    original, patched = (Path(each, script.get("cd", "")) for each in copies)
    words, env = shlex.split(script["command"]), script.get("env", {})
    ours = ["--no-mlflow", "--no-trace", "--runs-dir", str(work / "runs"), "--time", options.time]
    execute([PROFKIT, "tune", *ours, *shlex.split(script.get("options", "")), *words], patched, env)
    run = profiler_kit.load_run(runs_dir=work / "runs")
    if not (run.tuning and run.results[1:] and (promised := run.results[1].comparison)):
        raise Missed("nothing was shown to be faster")
    config, found = run.results[1].config, label(run.tuning.leader)
    if left_out := run.patched.left_out if run.patched else {*run.tuning.leader} - {"allocator", "threads"}:
        raise Missed(f"{found}: no edit gives {', '.join(left_out)}")
    if run.patch:
        execute(["git", "apply", run.patch], patched, {})
    new_words = [words[0], *new_arguments(words[1:], run.patched.arguments if run.patched else [])]
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS") if config.threads else (), str(config.threads))
    own = threads if run.results[0].config.threads == config.threads else {}
    sides = [
        (words, original, env | own),
        (new_words, patched, env | threads | allocators.variables(config.allocator, {})),
    ]
    logs = []
    for pair in range(options.pairs):
        order = (0, 1) if pair % 2 else (1, 0)
        times = {side: bare_s(*sides[side], options.seconds, script.get("cycle", 1)) for side in order}
        logs.append(math.log(times[0] / times[1]))
    error, given = paired(logs).ratio / promised.speedup - 1, "patch applied" if run.patch else "no edit needed"
    verdict = "within 5%" if abs(error) <= 0.05 else "MISSED"
    return f"{found}; {given}; promised {promised.speedup:.3f}, bare {ratio(logs)}: {error:+.1%}, {verdict}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="only these scripts")
    parser.add_argument("--folder", type=Path, default=os.environ.get("PROFKIT_PUBLIC_SCRIPTS"))
    parser.add_argument("--time", default="80s", help="for each search")
    parser.add_argument("--pairs", type=int, default=3, help="of bare runs")
    parser.add_argument("--seconds", type=float, default=3, help="that each bare run is timed for")
    options = parser.parse_args()
    if not (options.folder and (listing := options.folder / "scripts.toml").is_file()):
        return print("Skipped: give --folder or PROFKIT_PUBLIC_SCRIPTS a folder that has a scripts.toml.")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        return print("Skipped: it needs `unshare` and `ip`, and the right to make a network namespace.")
    scripts = tomllib.loads(listing.read_text())
    if unknown := {*options.names} - {*scripts}:
        parser.error(f"{listing} has no {', '.join(sorted(unknown))}")
    print_machine()
    print(f"The copies, runs and logs are in {(work := Path(tempfile.mkdtemp(prefix='bench-patch-')))}", flush=True)
    for name in options.names or scripts:
        try:
            said = row(options.folder / name, scripts[name], work / name, options)
        except Missed as error:
            said = f"MISSED: {error}"
        print(f"{name}: {said}", flush=True)


if __name__ == "__main__":
    main()
