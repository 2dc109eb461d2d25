"""Each operator's own time on the host, and the device time of what it launched."""

from collections import Counter, defaultdict

from profiler_kit.records import Operator
from profiler_kit.traces.chrome import DEVICE_WORK, Event


def operators(slices: list[Event]) -> list[Operator]:
    calls: Counter[str] = Counter()
    self_us: defaultdict[str, float] = defaultdict(float)
    device_us: defaultdict[str, float] = defaultdict(float)
    stacks: defaultdict[object, list[Event]] = defaultdict(list)
    owners = {}
    for event in slices:
        if event.cat != "cpu_op":
            continue
        stack = stacks[event.pid, event.tid]
        while stack and stack[-1].ts + stack[-1].dur < event.ts + event.dur / 2:
            stack.pop()
        if stack:
            self_us[stack[-1].name] -= event.dur
        stack.append(event)
        calls[event.name] += 1
        self_us[event.name] += event.dur
        owners[event.args.get("External id")] = event.name
    for event in slices:
        if event.cat in DEVICE_WORK and (owner := owners.get(event.args.get("External id", -1))):
            device_us[owner] += event.dur
    found = [
        Operator(name, count, max(0.0, self_us[name]) / 1000, device_us.get(name, 0) / 1000 if device_us else None)
        for name, count in calls.items()
    ]
    return sorted(found, key=lambda operator: (operator.device_ms or 0, operator.self_ms), reverse=True)
