"""A loop without a framework that writes down each signal it gets, and ends once the file `stop` exists."""

import os
import signal
import sys
import time

rank = os.environ.get("RANK", "")


def note(number, frame):
    with open(f"signals{rank}", "a") as file:
        file.write(f"{signal.Signals(number).name}\n")


def step():
    time.sleep(0.002)


signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As scripts do whose output goes to `head`.
for name in sys.argv[1:]:
    signal.signal(signal.Signals[name], note)
steps = 0
while not os.path.exists("stop"):
    step()
    steps += 1
    if os.path.exists("leave-group"):
        os.setpgrp()
    if steps % 20 == 0:
        with open(f"partial{rank}", "w") as file:
            file.write(f"{os.getpid()} {steps}")
        os.replace(f"partial{rank}", f"progress{rank}")
open(f"checkpoint{rank}", "w").close()
