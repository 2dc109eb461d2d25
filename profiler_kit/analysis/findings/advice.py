"""What a rule finds, and how its suggestions are worded for the command in use."""

from typing import Literal, NamedTuple

from profiler_kit.core import allocators
from profiler_kit.core.explanations import Finding
from profiler_kit.core.facts import Place

Command = Literal["run", "script", "watch", "analyze"]
"""`script` is `run` on a script."""


class Suggestion(NamedTuple):
    axis: str
    value: str | None
    """None is whichever value is not in use."""

    in_code: str
    """The same change, for someone who runs code of their own."""

    for_script: str | None = None
    """The option that applies it to a script, if there is one."""


class Diagnosis(NamedTuple):
    code: str
    text: str
    advice: str = ""
    """It follows the text, and has `{}` where each suggestion goes."""

    suggestions: tuple[Suggestion, ...] = ()
    place: Place | None = None


OTHER_LAYOUT = Suggestion(
    "memory_format", None, "the other memory format (channels_last or contiguous)", "the other --memory-format"
)
BF16_WEIGHTS = Suggestion("precision", "bf16-true", "keeping the weights in bfloat16")
RETAIN_MEMORY = Suggestion("allocator", "retain", f"`{allocators.line('retain')}`", "--allocator default,retain")
COMPILE = Suggestion("compile", "on", "torch.compile", "--compile as-is,on")
FUSED_OPTIMIZER = Suggestion("optimizer", "fused", "fused=True", "--optimizer fused")
CHECK_WORKERS = " Workers can change the data, which `run --workers` will check."


def worded(diagnosis: Diagnosis, command: Command) -> Finding:
    """A diagnosis as a finding, with its suggestions worded for the command. Only `run` has options for the axes."""
    words = [
        _as_option(each) if command == "run" else (command == "script" and each.for_script) or each.in_code
        for each in diagnosis.suggestions
    ]
    message, place = " ".join(filter(None, [diagnosis.text, diagnosis.advice.format(*words)])), diagnosis.place
    return Finding(diagnosis.code, message, place.file, place.line) if place else Finding(diagnosis.code, message)


def _as_option(suggestion: Suggestion) -> str:
    flag = "--" + suggestion.axis.replace("_", "-")
    return f"{flag} {suggestion.value}" if suggestion.value else f"the other {flag}"
