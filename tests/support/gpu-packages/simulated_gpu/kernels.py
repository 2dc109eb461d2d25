"""`torch.cuda._sleep`, the one kernel that takes time, and its events in a profiler's trace."""

import gzip
import json
import os
from time import monotonic

import torch

from simulated_gpu import CYCLES_PER_S, streams

LEFT_ATTACHED = 1.2
"""How much longer kernels take after a trace that did not detach CUPTI: the most that users have reported."""

_slowdown = 1.0
_LAUNCH = "simulated launch"
_traced = []
"""For each launch under a profiler, the seconds that it spent in the queue and on the card."""


def sleep(cycles):
    torch.cuda._lazy_init()
    seconds = cycles / CYCLES_PER_S
    if not torch.autograd._profiler_enabled():
        streams.current().launch(seconds * _slowdown)
        return
    with torch._C._profiler._RecordFunctionFast(f"{_LAUNCH} {len(_traced)}"):
        now = monotonic()
        _traced.append((streams.current().launch(seconds) - now, seconds))


def install():
    profile = torch.profiler.profiler._KinetoProfile
    initialize, stop, export = profile.__init__, profile.stop_trace, profile.export_chrome_trace

    def without_cupti(self, *args, **kwargs):
        initialize(self, *args, **kwargs)
        self.activities, self.use_device = {torch.profiler.ProfilerActivity.CPU}, None

    def stop_trace(self):
        global _slowdown
        _slowdown = 1.0 if os.environ.get("TEARDOWN_CUPTI") == "1" else LEFT_ATTACHED
        stop(self)

    def with_kernels(self, path, *args, **kwargs):
        export(self, path, *args, **kwargs)
        opener = gzip.open if str(path).endswith(".gz") else open
        with opener(path, "rt") as file:
            trace = json.load(file)
        launches = [each for each in trace["traceEvents"] if str(each.get("name")).startswith(_LAUNCH)]
        for launch in launches:
            index = int(launch["name"].removeprefix(_LAUNCH))
            queued_s, seconds = _traced[index]
            launch.update(cat="cuda_runtime", name="cudaLaunchKernel", args={"correlation": 1 + index})
            kernel = {"cat": "kernel", "name": "spin_kernel", "pid": 0, "tid": 7, "dur": 1e6 * seconds}
            kernel |= {"ts": launch["ts"] + 1e6 * queued_s, "args": {"device": 0, "stream": 7, **launch["args"]}}
            trace["traceEvents"].append(launch | kernel)
        with opener(path, "wt") as file:
            json.dump(trace, file)

    profile.__init__, profile.stop_trace, profile.export_chrome_trace = without_cupti, stop_trace, with_kernels
