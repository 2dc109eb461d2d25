"""The options that several commands share."""

from typing import Annotated, Any

import typer

FORMATS = ("table", "json", "csv", "markdown", "html")

# Everything arrives as text and is checked in one place, the same as from Python or a file.
Many = list[str] | None
One = str | None


def flag(name: str, help: str) -> Any:
    return typer.Option(name, help=help)


def option(name: str, metavar: str, help: str, *short: str) -> Any:
    return typer.Option(name, *short, metavar=metavar, help=help, show_default=False)


SCRIPT_LAST = {"allow_interspersed_args": False}
"""All that follows a script's name is the script's."""

ArgumentsArgument = Annotated[Many, typer.Argument(metavar="ARGS", help="The script's own.", show_default=False)]
ChannelsLastOption = Annotated[bool, flag("--channels-last", "Short for --memory-format channels_last.")]
DataFnOption = Annotated[Many, option("--data-fn", "NAME", "The script's function that fetches a batch.")]
StepFnOption = Annotated[One, option("--step-fn", "NAME", "The script's function that takes one step.")]
FormatOption = Annotated[One, option("--format", "FORMAT", f"{', '.join(FORMATS)}. [table, or by the file's ending]")]
OutputOption = Annotated[One, option("--output", "FILE", "Write the results there.", "-o")]
RunsDirOption = Annotated[One, option("--runs-dir", "DIR", "Where runs are stored. [profkit-runs]")]
TrackingUriOption = Annotated[One, option("--tracking-uri", "URI", "The MLflow store or server. [./mlflow.db]")]
NameOption = Annotated[One, option("--name", "TEXT", "A name for the run.")]
TagOption = Annotated[Many, option("--tag", "KEY=VALUE", "A tag for the run.")]
ExperimentOption = Annotated[One, option("--experiment", "TEXT", "The MLflow experiment. [profkit]")]
NoMlflowOption = Annotated[bool, flag("--no-mlflow", "Keep the run only in its folder.")]
NoTraceOption = Annotated[bool, flag("--no-trace", "Capture no trace.")]
TraceStepsOption = Annotated[One, option("--trace-steps", "N", "Steps in the trace. [3]")]
WithStackOption = Annotated[bool, flag("--with-stack", "Record Python stacks in the trace.")]
PeakFlopsOption = Annotated[
    One, option("--peak-flops", "RATE", "One device's peak FLOP/s, such as 312T. [known or measured]")
]
PeakBandwidthOption = Annotated[One, option("--peak-bandwidth", "RATE", "Its memory's bytes a second, such as 2039G.")]
