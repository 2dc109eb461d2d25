"""Ray and torchrun listen on all interfaces, and Ray calls outside addresses. Here there is only loopback."""

import os
import subprocess

import pytest

# As process 1 of a namespace of its own, the command takes all that it started with it.
_UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_WITH_LOOPBACK = ["sh", "-c", 'ip link set lo up && "$@"; exit $?', "sh"]


def isolated(*command, cwd=".", **env):
    try:
        subprocess.run([*_UNSHARE, *_WITH_LOOPBACK, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs `unshare` and `ip`, and the right to make a network namespace")
    return subprocess.run(
        [*_UNSHARE, *_WITH_LOOPBACK, *map(str, command)],
        cwd=cwd,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env,
        capture_output=True,
        text=True,
        timeout=500,
    )
