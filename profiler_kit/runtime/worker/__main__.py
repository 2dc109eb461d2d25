"""`python -P -m profiler_kit.runtime.worker ROLE FRAMEWORK SOCKET [MODULE ...]`"""

import os
import socket
import sys

from profiler_kit.runtime.worker.launcher import serve_launches
from profiler_kit.runtime.worker.requests import serve

role, framework, descriptor, *preload = sys.argv[1:]
channel = socket.socket(fileno=int(descriptor))
channel.set_inheritable(False)
if role == "worker":
    serve(channel, framework)
else:
    serve_launches(channel, framework, preload, spawn=role == "spawn")
# Tearing down a framework takes a second, and nothing is left to save.
os._exit(0)
