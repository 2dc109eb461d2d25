"""Starts two Ray nodes and runs profkit on them. Only for a network namespace that has nothing but loopback."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

assert not any(stats.isup for name, stats in psutil.net_if_stats().items() if name != "lo")
BIN, HEAD, home = Path(sys.executable).parent, "127.0.0.2:6379", Path.cwd()
(home / "ray_bootstrap_config.yaml").write_text("{}")  # Else the head asks which cloud it is in.
os.environ |= {"HOME": str(home), "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "t" * 64}
os.environ |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "500"}


def start(number, *role):
    """A node cannot see the project's folder."""
    ports = ["--min-worker-port", f"{number}1000", "--max-worker-port", f"{number}1100"]
    command = [BIN / "ray", "start", "--block", "--node-ip-address", f"127.0.0.{number}", "--num-cpus", "1", *ports]
    hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none project && exec "$@"', "sh"]
    log = home / f"node{number}.log"
    node = subprocess.Popen(
        [*hidden, *command, "--object-store-memory", "100000000", *role],
        stdout=log.open("w"), stderr=subprocess.STDOUT, env=os.environ | {"PYTHONUNBUFFERED": "1"},
    )  # fmt: skip
    while "--block" not in log.read_text():
        assert node.poll() is None, log.read_text()
        time.sleep(0.2)
    return psutil.Process(node.pid)


def profkit(*arguments, verb="run"):
    command = [BIN / "profkit", verb, "--ray", HEAD, "--no-mlflow", "--format", "json", "--warmup", "1", *arguments]
    return subprocess.Popen(command, cwd="project", stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def outcome(process):
    out, err = process.communicate()
    return {"code": process.returncode, "out": out, "err": err}


start(2, "--head", "--include-dashboard", "false")
second = start(3, "--address", HEAD)
found = {"too_large": outcome(profkit("-m", "net.py:build", "--threads", "64"))}
pair = ["-m", "net.py:build", "--arg", "width=4,8", "--steps", "3"]
found["spread"] = outcome(profkit(*pair, "--env", "API_KEY=hunter2"))
held = ["--compile", "off", "--allocator", "default", "--precision", "fp32", "--no-trace"]
found["tuned"] = outcome(profkit("-m", "net.py:build", "--arg", "width=500000,4", "--steps", "3", *held, verb="tune"))

(started := home / "started").mkdir()
losing = profkit(*pair, "--no-trace", "--env", f"STARTED={started}")
while not {int(path.name) for path in started.iterdir()} & {each.pid for each in second.children(recursive=True)}:
    assert losing.poll() is None, outcome(losing)
    time.sleep(0.02)
for process in [second, *second.children(recursive=True)]:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()
found["lost"] = outcome(losing)
(home / "found.json").write_text(json.dumps(found))
