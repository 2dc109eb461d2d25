"""What exporting costs, how `list` grows, and whether clients that upload at once lose or duplicate anything."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench_common import PROFKIT, print_machine, whole_process

import profiler_kit
from profiler_kit import Run
from profiler_kit.storage import store
from profiler_kit.tracking import series
from profiler_kit.tracking.mlflow import Tracker

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.servers import Team, team_server


def copies(run: Run, folder: Path, numbers: range, *, whole: bool = True) -> list[Run]:
    made = []
    for number in numbers:
        target = folder / "profkit-runs" / f"{run.id}-{number:05}"
        if whole:
            shutil.copytree(store.folder_of(run), target)
        target.mkdir(parents=True, exist_ok=True)
        copy = store.read(store.folder_of(run) / store.RUN_FILE)
        copy.id, copy.folder = target.name, str(target)
        store.save(copy)
        made += [copy] * whole
    return made


def exporting(run: Run, folder: Path, uri: str, name: str) -> None:
    started, times = time.perf_counter(), []
    with Tracker(uri) as tracker:
        tracker.problem(None)
        opening_s = time.perf_counter() - started
        for copy in copies(run, folder / name, range(10)):
            started = time.perf_counter()
            tracker.upload(copy, None)
            times.append((time.perf_counter() - started) / len(run.results))
    print(f"Exporting to {name}: {statistics.median(times):.2f} s a config, after {opening_s:.1f} s to load MLflow")


def listing(run: Run, folder: Path) -> None:
    seconds = []
    for numbers in (range(1000), range(1000, 10_000)):
        copies(run, folder, numbers, whole=False)
        seconds.append(statistics.median(whole_process([PROFKIT, "list"], str(folder))[0] for _ in range(5)))
    print(f"list: {seconds[0]:.2f} s for 1,000 runs, and {seconds[1] / seconds[0]:.1f}x that for 10,000", flush=True)


def crowd(run: Run, folder: Path, team: Team, clients: int, each: int) -> None:
    for client in range(clients):
        copies(run, folder / str(client), range(client * each, (client + 1) * each))
    command, quiet = [PROFKIT, "sync", "--experiment", "crowd"], subprocess.DEVNULL
    processes = [subprocess.Popen(command, cwd=str(client), stdout=quiet, stderr=quiet) for client in range(clients)]
    codes = Counter(process.wait() for process in processes)
    found, steps = team.runs("crowd"), len(list(series.per_step(run.results[0]))) // 4

    def is_whole(info: dict[str, str]) -> bool:
        points = team.api("metrics/get-history", run_id=info["run_id"], metric_key="steps/step_ms", max_results=999)
        return info["status"] == "FINISHED" and len(points.get("metrics", [])) == steps

    ids = Counter(tag["value"] for one in found for tag in one["data"]["tags"] if tag["key"] == "profkit.run_id")
    whole = sum(is_whole(one["info"]) for one in found)
    print(f"{clients} clients, exit codes {dict(codes)}: {whole} of {clients * each} runs whole, ", end="")
    print(f"{ids.total() - len(ids)} duplicated")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--runs", type=int, default=25, help="for each client")
    options = parser.parse_args()
    print_machine()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        os.chdir(folder)
        run = profiler_kit.run("resnet18", input_shape="3,32,32", batch_size=2, time=3)
        exporting(run, folder, "sqlite:///mlflow.db", "SQLite")
        listing(run, folder / "many")
        with team_server(folder / "server") as team:
            os.environ |= team.logins["ada"]
            exporting(run, folder, team.url, "the server")
            crowd(run, folder, team, options.clients, options.runs)


if __name__ == "__main__":
    main()
