"""Apply a config's settings to a script from outside, verify them, and find their edits."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from msgspec import structs
from torch import nn

from profiler_kit.core.axes import AS_IS, AXES
from profiler_kit.core.config import Config, given_to_script, script_config
from profiler_kit.core.edits import Edits, recipe
from profiler_kit.core.errors import Unsupported
from profiler_kit.core.facts import Facts, Place
from profiler_kit.core.messages import Started, Warn
from profiler_kit.core.options import flag_of
from profiler_kit.core.training_sample import Sampling
from profiler_kit.runtime import faults
from profiler_kit.runtime.backends import checks
from profiler_kit.runtime.backends.pytorch import tracing
from profiler_kit.runtime.backends.pytorch.hooks.models import Model, Models
from profiler_kit.runtime.backends.pytorch.sampling.script import ScriptSampler
from profiler_kit.runtime.backends.pytorch.script_counts import RUNS_COMPILED_CODE, ScriptCounts
from profiler_kit.runtime.backends.pytorch.settings import compile, denormals, switches, table
from profiler_kit.runtime.backends.pytorch.settings.followed_script import FollowedScript
from profiler_kit.runtime.backends.pytorch.settings.origins import Origins
from profiler_kit.runtime.backends.pytorch.settings.script_editor import ScriptEditor
from profiler_kit.runtime.backends.pytorch.settings.setting import ScriptSetting
from profiler_kit.runtime.drivers.steps import StepFinder
from profiler_kit.runtime.faults import Function


class Settings:
    def __init__(self, steps: StepFinder, config: Config, sampling: Sampling | None, edits: Edits | None) -> None:
        """Made as torch is imported, before the hooks that time the script, so that they time these too.

        With `edits`, the script is a patched copy, and none of their settings is applied.
        """
        self._edits, self._whole, as_written = edits, _for_torch(config), script_config("")
        config = structs.replace(config, **{name: getattr(as_written, name) for name in (edits or Edits()).settings})
        given, self._config = given_to_script(config), _for_torch(config)
        self._script = script = FollowedScript(steps, self._config, checks_numerics=sampling is not None)
        self._counts, self._missed = ScriptCounts(), set[str]()
        self.outside_models: str | None = None
        """A function that holds a part of the forward pass."""

        self._given: dict[str, ScriptSetting] = {}
        for name, setting in table.SETTINGS.items():
            if name in given and (setting.in_script or setting.apply_to_process):
                self._given[name] = setting.in_script(script) if setting.in_script else setting
        if refused := [flag_of(name) for name in given if name not in self._given]:
            raise Unsupported(f"profkit cannot set {' or '.join(refused)} in a script.")
        self.sampler = ScriptSampler(steps, self._whole, sampling) if sampling else None
        self._origins = Origins(script.first_steps) if given and not edits else None

    def apply_to_process(self) -> None:
        table.apply_to_process(self._config)

    def attach(self, models: Models) -> None:
        self._script.models = models
        models.on_new.append(self._adopt)
        models.on_missed = self._warn_of_missed
        if self.sampler:
            self.sampler.attach(models)

    def _warn_of_missed(self, module: nn.Module) -> None:
        flags = [flag_of(name) for name in AXES if name in self._given and table.SETTINGS[name].apply_to_model]
        if flags and (kind := type(module).__name__) not in self._missed:
            self._missed.add(kind)
            self._script.steps.loop.tell(Warn(f"{kind} trains as the script wrote it, without {' or '.join(flags)}."))

    def _adopt(self, model: Model, module: nn.Module) -> None:
        """Prepare a new model. Its wrappers are made at its first call, since a lazy layer has no weights yet."""
        for callback in self._script.on_new_model:
            callback(module)
        weight, by_device = next(module.parameters()), dict[str, list[Function]]()

        def around(call: Function, /, *args: Any, **kwargs: Any) -> Any:
            if (wrappers := by_device.get(device := weight.device.type)) is None:
                if (own := model.module()) is None or any(map(nn.parameter.is_lazy, own.parameters())):
                    self._script.models.found_late = True
                    return call(*args, **kwargs)
                wrappers = by_device[device] = self._wrappers(model, own, call, device)
            for wrapper in wrappers:
                call = partial(wrapper, call)
            return call(*args, **kwargs)

        model.around = around if self._script.wrappers else None

    def _wrappers(self, model: Model, module: nn.Module, plain: Function, device: str) -> list[Function]:
        """The settings' wrappers for a model. If one setting fails, the model gets none."""
        config = structs.replace(self._config, device=device)
        try:
            return [wrapper for make in self._script.wrappers if (wrapper := make(config, model, module, plain))]
        except Exception as error:
            faults.report(error)
            for callback in (*self._script.on_failed_model, self._warn_of_missed):
                callback(module)
            return []

    @contextmanager
    def inspecting(self, *, eager: bool) -> Iterator[None]:
        """One call of a model, with its operators counted. `eager` leaves out our own compiling."""
        script, counts = self._script, self._counts
        script.runs_eagerly = eager or not RUNS_COMPILED_CODE
        counts.missed_graphs |= not RUNS_COMPILED_CODE and bool(tracing.graphs()) and not script.ran_compiled
        try:
            with counts if self._given and not counts.missed_graphs else nullcontext():
                yield
        finally:
            script.runs_eagerly = False

    @property
    def taken_out(self) -> dict[str, list[Place]] | None:
        return self._script.taken_out or None

    def end_survey(self) -> None:
        self._script.first_steps.close()

    def verify(self, started: Started, models: list[Model]) -> None:
        self._script.started, self._script.called = started, models
        config = structs.replace(self._config, device=started.settings.device, inference=self._script.steps.inference)
        facts, counts = started.facts, self._counts
        facts.threads = torch.get_num_threads()
        facts.switches |= switches.read()
        if counts.all_dtypes:
            counted = counts.operators()
            facts.operators.dtypes, facts.operators.layouts = counted.dtypes, counted.layouts
            facts.operators.attention_kernels = facts.operators.attention_kernels or counted.attention_kernels
        if config.compiles or tracing.graphs():
            facts.compiler = compile.compiler_state()
            facts.compiler.compile_s = sys.modules["torch._dynamo.utils"].calculate_time_spent()["total_wall_time"]
        started.environment = denormals.environment()
        idle = checks.without_effect(config, facts.operators.dtypes or {}, counts.layouts)
        reasons = {x.subject: x.reason for x in idle if x.subject in self._given and not counts.missed_graphs}
        reasons |= {name: reason for name, each in self._given.items() for reason in each.verify(config, facts)}
        reasons |= dict(self._missing_from_patch(structs.replace(self._whole, device=config.device), facts))
        started.observations = [checks.no_effect(name, reason) for name, reason in reasons.items()]
        if self._origins:
            effective = [name for name in self._given if name not in {*reasons, *started.unchanged}]
            editor = ScriptEditor(self._origins, models, effective, facts.in_use or [])
            for name in sorted(effective, key=lambda name: name != "workers"):  # The loaders' other edits depend on it.
                with editor.setting(name):
                    self._given[name].edit(config, editor)
            started.edits = editor.result()
            started.recipe = recipe(started.edits)
        if self.outside_models and (config.is_mixed or config.compiles):
            said = f"A part of the forward pass is in {self.outside_models}, outside any module's call."
            started.remarks.append(f"{said} The settings do not reach that part.")

    def _missing_from_patch(self, config: Config, facts: Facts) -> Iterator[tuple[str, str]]:
        for name in self._edits.settings if self._edits else ():
            setting = table.SETTINGS[name]
            if not (setting.shows(config, facts) if setting.shows else not any(setting.verify(config, facts))):
                yield name, f"The patched script runs without {flag_of(name)}."


def _for_torch(config: Config) -> Config:
    neutral = {name: AXES[name].reference for name in AXES if getattr(config, name) == AS_IS}
    return structs.replace(config, **neutral, framework="torch", optimizer=None, script=None)
