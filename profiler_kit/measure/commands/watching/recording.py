"""One watched process's steps, as a measurement."""

import copy
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from profiler_kit.analysis import wall_time
from profiler_kit.core import allocators, messages as m, nvml, ranks
from profiler_kit.core.config import UNKNOWN, Config, given_to_script
from profiler_kit.core.errors import ProfkitError
from profiler_kit.core.facts import Facts
from profiler_kit.core.measurement import Measurement, Memory, Trial, WarmUp
from profiler_kit.core.wall_time import Spent
from profiler_kit.measure.commands.watching.slowdown import StepHistory
from profiler_kit.measure.commands.watching.tally import Tally
from profiler_kit.measure.schedule import samples
from profiler_kit.measure.stacks.sampler import StackSampler, rate_for
from profiler_kit.measure.workers import host


class Recording:
    def __init__(self, joined: m.Joined, blank: Measurement, trace_path: str, cards: dict[str, nvml.CardState]) -> None:
        """`trace_path` is where rank 0's trace belongs."""
        self.joined, self.measurement, self._asked = joined, copy.deepcopy(blank), blank.config
        self._trace_path, self._cards = ranks.rank_path(trace_path, joined.rank), cards
        self.started: m.Started | None = None
        self.untraced: str | None = None
        """Why there is no trace, though one was wanted."""

        self._ended_at: float | None = None
        self._spent: Spent | None = None
        self._updates_skipped = 0
        self._traced: m.Traced | None = None
        self._warming, self._timed = Tally(), Tally()
        self._memory: Memory | None = None
        self._history = StepHistory()
        self._sampler: StackSampler | None = None
        self.latest_step = 1

    @property
    def has_ended(self) -> bool:
        return self._ended_at is not None

    def end(self) -> None:
        self._ended_at = time.perf_counter()

    @property
    def has_timed_steps(self) -> bool:
        return bool(self._timed.totals.steps)

    def receive(self, message: m.Message) -> None:
        if isinstance(message, m.Timed | m.Ended) and message.facts:
            self.measurement.facts |= message.facts
        match message:
            case m.Timed():
                (self._warming if message.warming_up else self._timed).add(message)
                self._memory = message.memory
                samples.add_work(self.measurement, message.work)
                if message.spans and self._sampler:
                    self._sampler.add(message.spans)
                    self._history.add(message.block, numbers := message.spans.steps)
                    self.latest_step = max(numbers, default=self.latest_step)
            case m.Started():
                self._begin(message)
            case m.Traced():
                self._traced = message
                if not message.native_file:  # Converting one would take a core from the training.
                    self.add_trace()
            case m.TimeSpent():
                self._spent = message.spent
            case m.Untraced():
                self.untraced = message.reason
            case m.Ended():
                self._updates_skipped = message.updates_skipped
                self.measurement.facts |= Facts(loader=message.loader)
                on_cpu, memory = self.measurement.config.device in ("cpu", UNKNOWN), message.run_memory
                self.measurement.run_memory_bytes = memory.rss_bytes if on_cpu else memory.allocated_bytes

    def _begin(self, started: m.Started) -> None:
        measurement, self.started = self.measurement, started
        if started.pid and not self._sampler:
            self._history = StepHistory(started.facts.loader.num_workers or 1)
            self._sampler = StackSampler(started.pid, rate_for(started))
        samples.add_facts(measurement, started)
        samples.add_other_programs(measurement, nvml.state_of(started.gpu_ids, self._cards))
        samples.add_effects(measurement, started.observations)
        # The config says what ran: each setting that took effect, and for the rest what was seen.
        given = {name: getattr(self._asked, name) for name in given_to_script(self._asked)}
        failed = {name: getattr(Config(model=""), name) for name in given if name in measurement.facts.no_effect}
        took_effect = {name: value for name, value in given.items() if name not in failed}
        if "allocator" in measurement.facts.no_effect:
            failed["allocator"] = allocators.DEFAULT
        seen = {"threads": host.logical_cores()} | failed | started.settings.config_fields() | took_effect
        measurement.config = structs.replace(self._asked, **seen)
        measurement.device_name = started.device_name or host.cpu_name()

    def stop_sampling(self) -> None:
        if self._sampler:
            self._sampler.finish()

    def add_trace(self) -> None:
        """Move it out of the process's own folder."""
        traced, self._traced = self._traced, None
        if not (traced and (written := self.joined.trace_path)):
            return
        try:
            samples.add_trace(self.measurement, written, traced)
            os.replace(written, self._trace_path)
            self.measurement.trace = self._trace_path
        except (ProfkitError, OSError) as error:
            self.measurement.trace, self.untraced = None, str(error).rstrip(".")
        if traced.native_file and not self.joined.rank:
            with suppress(OSError):
                (kept := Path(self._trace_path).parent / traced.native_file).parent.mkdir(parents=True, exist_ok=True)
                shutil.move(Path(written).parent / traced.native_file, kept)

    def add_wall_time(self, started_at: float, ended_at: float, *, exited_cleanly: bool) -> None:
        """The moments are the command's. Call it after `update`."""
        measurement, spent = self.measurement, self._spent
        if not (spent and measurement.trials):
            return
        step_s = measurement.trials[0].warm_up.step_ms / 1000
        wall = wall_time.divide(spent, step_s, started_at, ended_at, self._ended_at or ended_at)
        is_complete = exited_cleanly and self._timed.totals.steps < (measurement.plan.steps or math.inf)
        measurement.wall_s, measurement.rare_costs = wall, wall_time.rare_costs(spent, wall)
        measurement.forecast = wall_time.forecast(measurement, spent, wall, is_complete=is_complete)

    def why_no_step_counts(self) -> str | None:
        totals = [self._warming.totals, self._timed.totals]
        if any(each.skipped for each in totals):
            return "No step can be counted: the gradient scaler skipped every update."
        if any(each.compiled for each in totals):
            return "No step can be counted: something was compiled in each of them."
        return None

    def update(self) -> list[str]:
        """Make the one trial anew, from the steps so far. Gives the notes on it."""
        measurement, notes = self.measurement, []
        if self.untraced:
            notes.append(f"No trace was captured: {self.untraced}.")
        tally = self._timed if self._timed.totals.steps else self._warming
        if not (self.started and (totals := copy.deepcopy(tally.totals)).steps):
            return notes
        warming = self._warming.totals
        # A script that is killed never gives its own count of the skipped updates.
        early = max(self.started.warm_up.skipped_updates, warming.skipped)
        warm_up = WarmUp(
            first_step_ms=self.started.warm_up.first_step_ms,
            steps=0 if tally is self._warming else warming.steps + warming.skipped + warming.compiled,
            step_ms=sum(totals.phase_ms.values()) / totals.steps,
            skipped_updates=max(0, max(early + self._timed.totals.skipped, self._updates_skipped) - totals.skipped),
        )
        measurement.trials = [
            Trial(round=0, sitting=0, warm_up=warm_up, memory=self._memory, blocks=tally.blocks(), totals=totals)
        ]
        measurement.samples_per_step = max(1, round(totals.samples / totals.steps)) if totals.samples else None
        samples.count_work(measurement)
        if self._sampler:
            samples.set_lines(measurement, self._sampler.lines(), self._sampler)
            measurement.slowdown = self._history.slowdown(self._sampler)
        if tally is self._warming:
            notes.append("The loop ended during warm-up, so these are its first steps, which are often slower.")
        size = 0 if measurement.facts.accumulation else measurement.samples_per_step or 0
        if size >= 1.5 * (measurement.config.batch_size or size or 1):
            notes.append(f"A step takes several batches: {size:,} samples on average.")
        return notes
