"""Name the functions that fill `other`, by looking at the script's stack now and then."""

import _thread
import random
import sys
import time
from types import CodeType, FrameType

from profiler_kit.core.measurement import OTHER, Block
from profiler_kit.runtime import functions
from profiler_kit.runtime.clock import Clock, Sample

WORTH_NAMING = 0.10
MEAN_PAUSE_S = 0.01
MOST_IN_A_STEP = 100_000
_NAMELESS = ("<", "wrap", "_wrap", "inner", "decorate")


class Sampler:
    """Samples the script's stack. Its thread starts only once `other` has been a large share of a block."""

    def __init__(self, clock: Clock, loop_code: set[CodeType]) -> None:
        self._clock, self._loop_code, self.thread = clock, loop_code, _thread.get_ident()
        self.seen: list[Sample] = []
        self._running = self._stopped = False

    def take(self) -> list[Sample]:
        seen, self.seen = self.seen, []
        return seen

    def start_if_needed(self, block: Block) -> None:
        if not (self._running or self._stopped) and sum(block.phase_ms.get(OTHER, ())) > WORTH_NAMING * sum(
            block.step_ms()
        ):
            self._running = True
            _thread.start_new_thread(self._sample, ())  # The script does not see it among its threads.

    def stop(self) -> None:
        self._stopped = True

    def _sample(self) -> None:
        draw = random.Random(0)  # An even beat could fall in step with the loop.
        while not self._stopped:
            time.sleep(draw.uniform(0, 2 * MEAN_PAUSE_S))
            if self._clock.phase == OTHER and (frame := sys._current_frames().get(self.thread)):
                self.seen.append((time.perf_counter_ns(), name_of(frame, self._loop_code)))
                del self.seen[MOST_IN_A_STEP:]
                del frame


def name_of(innermost: FrameType, loop_code: set[CodeType]) -> str:
    """The outermost function that is not the loop itself, and the user's own if there is one. Else the line."""
    stack = [each for each in functions.frames(innermost) if not functions.is_ours(each.f_code)][::-1]
    last = max((at for at, each in enumerate(stack) if each.f_code in loop_code), default=0)
    called = [each.f_code for each in stack[last + 1 :] if not each.f_code.co_name.startswith(_NAMELESS)]
    if own := next((code for code in called if functions.is_users(code.co_filename)), None):
        return f"{_short(own)} ({functions.place(own.co_filename, own.co_firstlineno)})"
    line = functions.place(stack[last].f_code.co_filename, stack[last].f_lineno) if stack else "?"
    return f"{_short(called[0])} (called at {line})" if called else line


def _short(code: CodeType) -> str:
    return code.co_qualname.rpartition("<locals>.")[2]
