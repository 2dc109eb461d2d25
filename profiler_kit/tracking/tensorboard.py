"""Write each config's folder as a TensorBoard run: scalars, HParams, text and the timeline."""

import re
import time
from pathlib import Path
from typing import Any

from profiler_kit.core.config import spell, varying
from profiler_kit.core.paths import XSPACE_FILE
from profiler_kit.core.result import Result, Run
from profiler_kit.reports import markdown
from profiler_kit.reports.data import tracked_metrics, verdict
from profiler_kit.reports.runs import describe
from profiler_kit.storage import store
from profiler_kit.tracking import series

PROFILE_SESSION = Path(XSPACE_FILE).parent.name
COLUMNS = (
    "step_time_ms", "speedup", "corrected_samples_per_s", "peak_memory_bytes", "corrected_mfu", "corrected_forward_ms",
    "corrected_backward_ms", "corrected_update_ms", "speedup_low", "speedup_high",
)  # fmt: skip
"""The metrics of the HParams table. Left to itself, it would open with the last single step."""

MAX_REPORTS = 16
"""The report covers all configs, so a copy in each would grow with the square of their number."""


def write_events(run: Run) -> None:
    # TensorBoard's own writers import TensorFlow where it is installed; these parts do not.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb
    from tensorboard.plugins.text.summary_v2 import text_pb
    from tensorboard.summary.writer.record_writer import RecordWriter

    report, now = markdown.render(describe(run)), time.time()
    started = re.sub(r"\D", "", run.created_utc)[:14]  # The same each time, so that a resumed run replaces its file.
    measured = [result for result in run.results if result.step_ms]
    differing = varying([result.config for result in run.results])
    metrics = [tracked_metrics(run, result) for result in measured]
    # HParams shows a missing figure as NaN.
    columns = [name for name in COLUMNS if all(name in each for each in metrics)]
    for number, result in enumerate(measured):
        hparams = _hparams(run, result, differing)
        events = [
            Event(wall_time=now, file_version="brain.Event:2"),
            Event(wall_time=now, summary=_columns(hparams, differing, columns)),
            Event(wall_time=now, summary=hparams_pb(hparams, trial_id=f"{run.id}/{result.folder}")),
        ]
        if number < MAX_REPORTS:
            events.append(Event(wall_time=now, summary=text_pb("report", report)))
        figures = [series.Point(f"summary/{k}", v, 0, now) for k, v in metrics[number].items()]
        for point in (
            *figures,
            *series.per_step(result),
            *series.system(result, run.environment.get("logical_cores") or 1),
        ):
            summary = Summary(value=[Summary.Value(tag=point.name, simple_value=point.value)])
            events.append(Event(wall_time=point.unix_time, step=point.step, summary=summary))
        (store.folder_of(run) / result.folder).mkdir(exist_ok=True)
        with (store.folder_of(run) / result.folder / f"events.out.tfevents.{started}.profkit").open("wb") as file:
            writer = RecordWriter(file)
            for event in events:
                writer.write(event.SerializeToString())


def write_profile(folder: Path, host: str, xspace: bytes) -> None:
    path = (folder / XSPACE_FILE).with_name(f"{host}.xplane.pb")
    path.parent.mkdir(parents=True, exist_ok=True)
    store.write_atomically(path, xspace)


def _hparams(run: Run, result: Result, differing: list[str]) -> dict[str, Any]:
    """Settings such as `arg.width` are also in `other`, since a table of several runs has only one run's columns."""
    settings = result.config.settings()
    own = {name: settings.get(name) for name in [*differing, *(name for name in settings if "." not in name)]}
    # A column has one type, which a setting that is a number in only some configs would break.
    mixed = [name for name in differing if len({type(each.config.settings().get(name)) for each in run.results}) > 1]
    plain = {
        name: value if isinstance(value, int) and name not in mixed else spell(name, value)
        for name, value in own.items()
    }
    keyed = " ".join(f"{name}={spell(name, value)}" for name, value in settings.items() if "." in name)
    names = {"run": run.name or run.id, "config": result.label}
    return plain | names | {"other": keyed, "verdict": verdict(run, result) or "-"}


def _columns(hparams: dict[str, Any], differing: list[str], figures: list[str]) -> Any:
    """The HParams table opens with five settings, and takes those that are said to differ before the others."""
    from tensorboard.plugins.hparams import metadata, plugin_data_pb2
    from tensorboard.plugins.hparams.summary_v2 import HParam, Metric, hparams_config_pb

    wanted = list(dict.fromkeys(["verdict", *differing, "run", "model", "batch_size", "device"]))
    first = wanted[: max(5, 1 + len(differing))]
    metrics = [Metric(f"summary/{name}", display_name=name.removeprefix("corrected_")) for name in figures]
    summary = hparams_config_pb(list(map(HParam, hparams)), metrics, 0)
    data = plugin_data_pb2.HParamsPluginData.FromString(summary.value[0].metadata.plugin_data.content)
    for column in data.experiment.hparam_infos:
        column.differs = column.name in first
    summary.value[0].metadata.CopyFrom(metadata.create_summary_metadata(data))
    return summary
