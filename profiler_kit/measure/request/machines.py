"""What a site offers to each framework: its devices and versions. Each is asked once."""

import logging
import os
from contextlib import closing
from typing import Any

from profiler_kit.core import catalog, messages as m, nvml, values
from profiler_kit.core.config import Plan
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.frameworks import DEFAULT_FRAMEWORK
from profiler_kit.measure.workers import host, interpreters
from profiler_kit.measure.workers.processes import DEFAULT_TIMEOUT_S, WorkerFailed
from profiler_kit.measure.workers.sites import Site

log = logging.getLogger(__name__)


class Machines:
    def __init__(self, site: Site, *, needs_device: bool = True) -> None:
        """A prediction does not need the device that it is for."""
        self.site, self._needs_device = site, needs_device
        self.host = site.call(host.environment)
        self._machines: dict[tuple[object, ...], m.Machine] = {}
        self._looked_for_cards: set[str] = set()

    @property
    def environment(self) -> dict[str, Any]:
        found = self.host
        for described in self._machines.values():
            found = described.environment | found
        return found

    def machine(self, framework: str, env: dict[str, str], plan: Plan) -> m.Machine:
        # Of all variables, only those that hide devices change the answer, and each asking costs an import.
        python = plan.python.get(framework)
        key = (framework, python, *sorted(item for item in env.items() if "VISIBLE_DEVICES" in item[0]))
        if key not in self._machines:
            self.site.call(interpreters.require, framework, python)
            try:
                with closing(self.site.worker(framework, env, plan, DEFAULT_TIMEOUT_S)) as worker:
                    self._machines[key] = worker.ask(m.Describe(), m.Machine)
            except WorkerFailed as error:
                hint = "Check the values of --env." if env else "`profkit doctor` checks the installation."
                raise ProfkitError(f"Cannot start {framework}. {error}", hint) from None
        return self._machines[key]

    def device(self, asked: str | None, framework: str, env: dict[str, str], plan: Plan) -> str:
        found = self.machine(framework, env, plan)
        device = (not self._needs_device and asked) or _device(asked, found)
        if device == "cpu" and not asked:
            self._warn_of_an_unusable_card(framework, found, env)
        return device

    def _warn_of_an_unusable_card(self, framework: str, found: m.Machine, env: dict[str, str]) -> None:
        if framework in self._looked_for_cards or "CUDA_VISIBLE_DEVICES" in os.environ | env:
            return
        self._looked_for_cards.add(framework)
        if card := next(iter(self.site.call(nvml.card_states).values()), None):
            said = "This machine has a GPU (%s) that %s cannot use, so it measures on the CPU. %s."
            log.warning(said, card.name, framework, found.advice["cuda"])

    def framework_of(self, model: object, env: dict[str, str], plan: Plan) -> str:
        if not isinstance(model, str) or len(options := catalog.frameworks_for(model)) == 1:
            return options[0] if isinstance(model, str) else DEFAULT_FRAMEWORK
        for framework in options:
            if framework != options[0] and not self._has(framework, plan):
                continue
            if values.match(model, [*catalog.BUILT_IN[framework], *self.machine(framework, env, plan).classifiers]):
                return framework
        return options[0]

    def _has(self, framework: str, plan: Plan) -> bool:
        try:
            self.site.call(interpreters.require, framework, plan.python.get(framework))
        except ProfkitError:
            return False
        return True


def device_id(device: str) -> str:
    """The machine's name for a config's device."""
    return "cuda:0" if device == "cuda" else device


def memory_of(device: str, found: m.Machine) -> int | None:
    """What a trial can have of it."""
    sizes = [gpu["memory_bytes"] for gpu in found.environment["gpus"] if gpu["device"] == device_id(device)]
    return min(filter(None, [*sizes, found.free_bytes.get(device_id(device))]), default=None)


def _device(asked: str | None, found: m.Machine) -> str:
    if asked is None:
        asked = next(iter(found.devices), "cpu").removesuffix(":0")
    if asked == "cpu" or device_id(asked) in found.devices:
        return asked
    kind = asked.partition(":")[0]
    if any(name.startswith(kind) for name in found.devices):
        raise ProfkitError(f"There is no device {asked}.", f"Choose from cpu, {', '.join(found.devices)}.")
    raise ProfkitError(f"No {kind.upper()} GPU is available.", f"{found.advice[kind]}, or use --device cpu.")
