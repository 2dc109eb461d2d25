"""Become the given command, with the card in every Python process below it."""

import os
import sys

from simulated_gpu import ledger

if len(sys.argv) < 2:
    sys.exit("usage: scripts/simulated-gpu COMMAND...")
try:
    os.execvpe(sys.argv[1], sys.argv[1:], os.environ | ledger.start())
except OSError as error:
    sys.exit(f"error: cannot run {sys.argv[1]}: {error.strerror}")
