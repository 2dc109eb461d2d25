"""Give a command its flags, from the table of options."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any

import typer

from profiler_kit.core.options import Option, flag_of, options_of

SCRIPT_LAST = {"allow_interspersed_args": False}
"""All that follows a script's name is the script's."""

ScriptArgument = Annotated[
    str | None,
    typer.Argument(metavar="SCRIPT", help="Your training script or command, in place of --model.", show_default=False),
]
ArgumentsArgument = Annotated[
    list[str] | None, typer.Argument(metavar="ARGS", help="The script's own.", show_default=False)
]


def with_flags(command: str, function: Callable[..., None]) -> Callable[..., None]:
    """`function` with the signature that Typer reads: its own arguments, and then the command's options.

    It is called with only the options that were given, as text, so that they are checked as those from Python are.
    """
    flags = {row.keyword: _parameter(row) for row in options_of(command).values()}
    own = inspect.signature(function).parameters.values()
    arguments = [each for each in own if each.name not in flags and each.kind != each.VAR_KEYWORD]

    @wraps(function)
    def call(**given: Any) -> None:
        function(**{name: value for name, value in given.items() if value not in (None, False, [])})

    call.__signature__ = inspect.Signature([*arguments, *flags.values()])  # type: ignore[attr-defined]
    call.__annotations__ = {each.name: each.annotation for each in (*arguments, *flags.values())}
    return call


def _parameter(row: Option) -> inspect.Parameter:
    kind = bool if row.metavar is None else (list[str] if row.repeats else str) | None
    flag = typer.Option(flag_of(row.keyword), *row.short_flags, metavar=row.metavar, help=row.help, show_default=False)
    default = False if row.metavar is None else None
    return inspect.Parameter(
        row.keyword, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=Annotated[kind, flag]
    )


def code_in(script: str | None, arguments: list[str] | None) -> list[str | None]:
    """The files of a command that --output must not overwrite."""
    return [script, *(word for word in arguments or [] if word.endswith((".py", ".sh")))]
