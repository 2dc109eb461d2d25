"""The one measuring loop. It knows no framework."""

import time
from collections.abc import Callable, Sequence

from profiler_kit.core.errors import OutOfMemory
from profiler_kit.core.messages import Timed
from profiler_kit.core.result import DATA, Block, Memory, WarmUp
from profiler_kit.runtime import cpu
from profiler_kit.runtime.backends import Mark, Step
from profiler_kit.runtime.drivers.feeding import Feeder
from profiler_kit.runtime.loaders import read_ahead
from profiler_kit.runtime.nvml import Card

WINDOW_S = 0.05
"""Warm-up looks at windows of about this length, or of one step if that is longer."""

STILL_FALLING = 0.95
SETTLE_CAP_S = 5.0
MIN_WINDOWS = 2

# A scaler that starts at 65536 needs up to 16 halvings, and torch gives up after 8 recompilations.
TROUBLE_CAP_STEPS = 24
TROUBLE_CAP_S = 60.0

ONE_THREAD = 0.98


class Loop:
    def __init__(
        self,
        step: Step,
        rss_limit_bytes: int | None = None,
        *,
        sole_process: bool = False,
        feeder: Feeder | None = None,
        agree: Callable[[Sequence[float]], Sequence[float]] = lambda values: values,
    ) -> None:
        """`sole_process` says that the step runs on the CPU, and that no other process takes part in it.

        Ranks must all take as many steps, so what the warm-up decides by goes through `agree`.
        """
        self.step, self.feeder, self._agree = step, feeder, agree
        self.phases = (DATA, *step.phases) if feeder else step.phases
        self._sole_process = sole_process
        self._rss_limit_bytes = rss_limit_bytes
        self._host = cpu.Host()
        self._card = Card.find(step.gpu_ids)

    def fed_step(self, mark: Mark) -> None:
        if self.feeder:
            self.step.feed(self.feeder.next())
            mark()
        self.step.run(mark)

    def rewind(self) -> None:
        """Back to the first batch, so that what is read back is not of an epoch's short last one."""
        if self.feeder:
            self.step.feed(self.feeder.first)

    def time(self, steps: int, lead_steps: int = 0) -> Timed:
        """Time consecutive steps. One mark ends a phase and starts the next, so no time falls between them."""
        step, count = self.step, lead_steps + steps
        width = len(self.phases)
        mark, run = step.clock.start(1 + count * width), self.fed_step if self.feeder else step.run
        before = self._host.usage()
        mark()
        for _ in range(lead_steps):
            run(mark)
        waited_from = self._host.waited_ms() if self._sole_process else None
        for _ in range(steps):
            run(mark)
        waited_to = self._host.waited_ms()
        device_ms, host_ms = step.clock.stop()
        used = self._host.usage().since(before)
        # Threads and children of its own compete for cores too, and that wait is the config's cost.
        waited_ms = None
        if waited_from is not None and waited_to is not None and used.thread_s >= ONE_THREAD * used.own_s:
            waited_ms = round(waited_to - waited_from, 3)

        gpu = self._card.sample() if self._card else None
        health = step.health()
        kept = {phase: slice(lead_steps * width + index, None, width) for index, phase in enumerate(self.phases)}
        block = Block(
            phase_ms={phase: device_ms[part] for phase, part in kept.items()},
            host_ms={phase: sum(host_ms[part]) for phase, part in kept.items()} if host_ms else {},
            lead_steps=lead_steps,
            skipped=[index - lead_steps for index in health.skipped if index >= lead_steps],
            finite=health.finite,
            compilations=health.compilations,
            ended_at=time.time(),
            wall_s=round(used.wall_s, 6),
            cpu_s=round(used.own_s, 6),
            other_cpu_s=round(used.busy_s - used.own_s, 6),
            waited_ms=waited_ms,
            rss_bytes=self._host.rss_bytes(),
            gpu=gpu,
            samples=self._samples(steps),
        )
        return Timed(block, self._memory())

    def _samples(self, steps: int) -> int | None:
        if not self.feeder:
            return None
        sizes, self.feeder.sizes = self.feeder.sizes[-steps:], []
        return sum(filter(None, sizes)) if all(sizes) else None

    def warm_up(self, steps: int | None, alive: Mark) -> WarmUp:
        """The first step, then `steps` more, or else as many as it takes for the time to stop falling."""
        first_step_ms = latest_ms = self._agree(self.time(1).block.step_ms())[0]
        least = max(self.step.min_warmup_steps, 2 * read_ahead(self.feeder.settings) if self.feeder else 0)
        started = time.perf_counter()
        done = skipped = compilations = 0
        windows: list[float] = []
        settled = None
        while steps is None or done < steps:
            alive()
            # Windows start small, because the first step says little about the next.
            size = max(1, min(round(WINDOW_S * 1000 / latest_ms), 4 * done, (steps or 1 << 30) - done))
            block = self.time(size).block
            done += size
            skipped += len(block.skipped)
            compilations += block.compilations
            latest_ms, elapsed_s, trouble = self._agree(
                [max(block.typical_ms(), 1e-4), time.perf_counter() - started, len(block.skipped) + block.compilations]
            )
            if steps is not None:
                continue
            if trouble:
                windows.clear()
                settled = False
                if done >= TROUBLE_CAP_STEPS or elapsed_s > TROUBLE_CAP_S:
                    break
                continue
            if size * latest_ms >= WINDOW_S * 1000 / 2:
                windows.append(latest_ms)
            if len(windows) >= MIN_WINDOWS and done >= least:
                settled = windows[-1] > STILL_FALLING * min(windows[:-1])
                if settled or (elapsed_s > SETTLE_CAP_S and len(windows) > MIN_WINDOWS):
                    break
        self._sole_process = self._sole_process and not self._host.has_children()
        return WarmUp(
            first_step_ms=first_step_ms,
            steps=done,
            step_ms=latest_ms,
            settled=settled,
            skipped_updates=skipped,
            compilations=compilations,
        )

    def reset_memory(self) -> Memory:
        """The peaks so far. From here on they leave out compilation and the search for kernels."""
        memory = self._memory()
        self._host.reset_peak_rss()
        self.step.reset_peak_memory()
        return memory

    def _memory(self) -> Memory:
        allocated, reserved = self.step.peak_memory()
        rss, limit = self._host.peak_rss_bytes(), self._rss_limit_bytes
        if limit and rss > limit:
            raise OutOfMemory(f"It took {rss / 1e6:,.0f} MB, and --memory-limit is {limit / 1e6:,.0f} MB")
        return Memory(rss_bytes=rss, allocated_bytes=allocated, reserved_bytes=reserved)
