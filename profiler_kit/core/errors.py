"""The errors that callers see."""

import signal


class ProfkitError(Exception):
    """Bad usage or input. `message` names the cause and `hint` the next step."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(f"{message} {hint}" if hint else message)
        self.message = message
        self.hint = hint


class Unsupported(Exception):
    """A valid config that cannot work here. It becomes a row, and the run goes on."""


class OutOfMemory(Exception):
    """A trial passed its memory limit."""


class NothingTrained(Exception):
    """The step would run without changing a weight, so its time would mislead."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, raised again once what was measured is saved in `folder`."""

    def __init__(self, folder: str) -> None:
        super().__init__(f"What was measured is in {folder}")
        self.folder = folder


def ending(exit_code: int) -> str:
    """How a process ended, to follow its name. The code is negative for a signal."""
    if exit_code >= 0:
        return f"exited with code {exit_code}"
    return "was killed by " + next((each.name for each in signal.Signals if each == -exit_code), f"signal {-exit_code}")


def over_the_limit(taken_bytes: int, limit_bytes: int) -> str:
    return f"It took {taken_bytes / 1e6:,.0f} MB, and --memory-limit is {limit_bytes / 1e6:,.0f} MB"
