"""Start the ranks of `--ranks` as torchrun would: with its variables, and a store to meet in.

The `torchrun` program itself would import torch anew in every trial, and listen on all interfaces.
"""

import os
import socket
import sys
from collections.abc import Callable
from typing import TypeVar

Started = TypeVar("Started")

_stores: list[object] = []


def start_ranks(count: int, start: Callable[[dict[str, str]], Started]) -> list[Started]:
    """`start` gets the variables that one rank needs beside this process's."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    defaults = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo" if sys.platform == "linux" else "lo0")
    shared = {name: value for name, value in defaults.items() if name not in os.environ}
    shared |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(count))
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0", "GROUP_WORLD_SIZE": "1"}
    shared |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "TORCHELASTIC_RUN_ID": "profkit"}
    shared |= {"TORCHELASTIC_RESTART_COUNT": "0", "TORCHELASTIC_MAX_RESTARTS": "0", "ROLE_NAME": "default"}
    ranks = [start(shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))) for rank in range(count)]

    from torch.distributed import TCPStore

    # Only now, since it starts a thread and `start` may fork.
    _stores.append(TCPStore("127.0.0.1", port, None, True, wait_for_workers=False, master_listen_fd=listener.detach()))
    return ranks
