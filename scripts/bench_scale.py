"""Does the cost of scheduling and storing grow in line with the number of configs?"""

import argparse
import tempfile
import time
from pathlib import Path

from bench_common import WORKLOADS, print_machine

import profiler_kit


def measure(configs: int) -> tuple[float, float, int]:
    """Wall seconds, the parent's own CPU seconds and the bytes stored, for real workers with a tiny model."""
    with tempfile.TemporaryDirectory() as folder:
        started, computing = time.perf_counter(), time.process_time()
        run = profiler_kit.run(
            f"{WORKLOADS}:numbered", arg={"number": list(range(configs))}, device="cpu", threads=1,
            steps=3, warmup=0, rounds=1, trace=False, mlflow=False, runs_dir=folder,
        )  # fmt: skip
        assert all(result.status == "ok" for result in run.results)
        size = Path(run.folder, "run.json").stat().st_size
        return time.perf_counter() - started, time.process_time() - computing, size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=int, nargs="*", default=[100, 300, 1000])
    print_machine()
    measure(2)  # Imports.
    for configs in parser.parse_args().configs:
        wall_s, parent_s, size = (figure / configs for figure in measure(configs))
        said = f"{1000 * wall_s:.0f} ms in all, {1000 * parent_s:.1f} ms of the parent's CPU, {size / 1e3:.1f} kB"
        print(f"{configs:5} configs, for each: {said}", flush=True)


if __name__ == "__main__":
    main()
