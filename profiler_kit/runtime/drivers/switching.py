"""Answer the requests to switch a running trial's config, alike for a workload and a script."""

from typing import Any

from profiler_kit.core import messages as m


def answer(request: m.CanSwitch | m.Switch, switcher: Any) -> m.Message:
    """`switcher` is the backend's, or None if it has none."""
    if isinstance(request, m.CanSwitch):
        return m.Switchable([bool(switcher and switcher.can_switch(config)) for config in request.configs])
    switcher.switch(request.config)
    return m.Switched()
