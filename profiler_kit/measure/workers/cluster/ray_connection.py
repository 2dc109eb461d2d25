"""Join a running cluster, and see what its nodes offer."""

import importlib.util
import logging
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

from profiler_kit.core import VERSION
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import FRAMEWORKS
from profiler_kit.core.secrets import hide_text, hide_uri
from profiler_kit.measure.workers.cluster.node_selection import Offer

REACH_S = 5
PROBE_S = 60


@contextmanager
def joined(address: str) -> Iterator[None]:
    if importlib.util.find_spec("ray") is None:
        raise ProfkitError("--ray needs Ray, which is not installed.", "Run `pip install ray`.")
    _check(address)
    import ray

    if ray.is_initialized():
        raise ProfkitError("This process has joined a Ray cluster already.", "Call ray.shutdown() first.")
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except Exception as error:
        reason = hide_text(str(error).strip().partition("\n")[0])
        hint = "`ray status --address ADDRESS` checks it. Ray and Python must be the same versions here and there."
        raise ProfkitError(f"Cannot join the Ray cluster at {hide_uri(address)}: {reason}", hint) from None
    try:
        with redirect_stdout(sys.stderr):  # Ray prints there that a node has died.
            yield
    finally:
        ray.shutdown()


def _check(address: str) -> None:
    """Ray would start a cluster for `local`, and try a dead address for minutes."""
    if address == "auto":
        return
    hint = "Give a running cluster's HOST:PORT, or auto. profkit never starts one."
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not (host and port) or parts.scheme not in ("", "ray"):
        raise ProfkitError(f"--ray {hide_uri(address)} is not a cluster's address.", hint)
    try:
        socket.create_connection((host, port), REACH_S).close()
    except OSError as error:
        raise ProfkitError(f"Nothing answers at {host}:{port}: {error.strerror or error}.", hint) from None


def on_node(node_id: str) -> Any:
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    return NodeAffinitySchedulingStrategy(node_id, soft=False)


def offers() -> tuple[list[Offer], dict[str, str]]:
    """The nodes that can measure, and for each other one the reason why it cannot."""
    import ray

    packages = [framework.install[0] for framework in FRAMEWORKS.values()]

    def probe() -> tuple[str, str, list[str]]:
        # Nested, so that it travels by value and can report a node without profkit.
        from contextlib import suppress
        from importlib import metadata

        from profiler_kit.core import VERSION
        from profiler_kit.measure.workers import host

        words = [host.cpu_name()]
        with suppress(Exception):  # Ray's own name for a card is the same for all its sizes.
            import pynvml

            pynvml.nvmlInit()
            for card in map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())):
                words.append(f"{pynvml.nvmlDeviceGetName(card)} {pynvml.nvmlDeviceGetMemoryInfo(card).total >> 30} GiB")
        versions = {}
        for name, build in ((name, build) for name in packages for build in ("", "-gpu", "-cpu")):
            with suppress(metadata.PackageNotFoundError):
                versions[name] = metadata.version(name + build)
        return VERSION, ", ".join([*words, *map(" ".join, versions.items())]), list(versions)

    task = ray.remote(num_cpus=0, max_retries=0)(probe)
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU", 0) >= 1]
    asked = [task.options(scheduling_strategy=on_node(node["NodeID"])).remote() for node in nodes]
    ray.wait(asked, num_returns=len(asked), timeout=PROBE_S)
    found, unfit = [], {}
    for node, answer in zip(nodes, asked, strict=True):
        name, resources = f"{node['NodeManagerHostname']}@{node['NodeManagerAddress']}", node["Resources"]
        if sum(other["NodeManagerAddress"] == node["NodeManagerAddress"] for other in nodes) > 1:
            name += f"/{node['NodeID'][:6]}"
        try:
            version, kind, has = ray.get(answer, timeout=0)
        except ray.exceptions.RayError as error:
            unfit[name] = "has no profkit" if isinstance(error, ImportError) else "does not answer"
            continue
        if version != VERSION:
            unfit[name] = f"has profkit {version}"
            continue
        cards = [key.partition(":")[2] for key in sorted(resources) if key.startswith("accelerator_type:")]
        cpus, gpus = int(resources["CPU"]), int(resources.get("GPU", 0))
        found.append(
            Offer(
                id=node["NodeID"],
                name=name,
                cpus=cpus,
                gpus=gpus,
                kind=", ".join([*cards, kind]),
                packages=frozenset(has),
            )
        )
    if not found:
        reason = next((f"{name} {why}" for name, why in unfit.items()), "it has no node with a CPU to offer")
        hint = f"Each node needs profiler-kit {VERSION} and the model's framework."
        raise ProfkitError(f"No node of the cluster can measure: {reason}.", hint)
    return found, unfit
