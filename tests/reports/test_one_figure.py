"""Every format of one run gives a quantity the same value."""

import csv
import html
import io
import json
import re
from pathlib import Path

import pytest
from msgspec import structs
from support import made_up
from support.stored import copy_runs

from profiler_kit import load_run
from profiler_kit.analysis.results import measurement_of, results_of, with_analyses
from profiler_kit.storage import store
from profiler_kit.tracking import mlflow, tensorboard

# In five of nine rounds the machine is twice as slow for the candidate, and in four for the baseline. So the raw
# medians are 40 and 60 ms, while the candidate is faster in all rounds but one.
SPEEDUP = (4 / 3) * 2 ** (-1 / 9)
STEP = 40 / SPEEDUP
FIGURES = {
    "step_time_ms": STEP,
    "speedup": SPEEDUP,
    "corrected_samples_per_s": 4000 / STEP,
    "corrected_forward_ms": 0.3 * STEP,
    "corrected_backward_ms": 0.6 * STEP,
    "corrected_update_ms": 0.1 * STEP,
}
SHOWN = ["32.4", "1.23x", "123", "9.72", "19.4", "3.24"]
RAW = ["66.7", "18.0", "36.0", "6.00"]


@pytest.fixture
def drifted():
    def result(slow_rounds, ms):
        return made_up.result([ms * (2 if at < slow_rounds else 1) for at in range(9)], batch_size=4, args={"ms": ms})

    run = made_up.run(result(4, 40), result(5, 30))
    run.folder = str(Path("profkit-runs", run.id).absolute())
    Path(run.folder).mkdir(parents=True)
    store.save(run)
    return run


def numbers(text):
    return re.findall(r"(?<![\w.#])\d+(?:\.\d+)?x?", text)


@pytest.mark.parametrize("format", ["table", "markdown", "html"])
def test_what_people_read(drifted, cli, format):
    text = cli("show", "--verbose", "--format", format).out
    if format == "html":
        text = html.unescape(re.sub(r"<(script|style|svg)\b.*?</\1>|<[^>]*>", " ", text, flags=re.DOTALL))
    assert set(SHOWN) <= set(numbers(text)) and set(RAW).isdisjoint(numbers(text))
    text = " ".join(text.split())
    assert all("raw" in text[max(0, each.start() - 60) : each.start()] for each in re.finditer(r"60\.0 ms", text))


def test_what_programs_read(drifted, cli):
    _, row = csv.DictReader(io.StringIO(cli("show", "--format", "csv").out))
    assert {name: float(row[name]) for name in FIGURES} == pytest.approx(FIGURES)
    assert (float(row["step_ms_median"]), float(row["forward_ms"])) == pytest.approx((60, 18))
    baseline, result = json.loads(cli("show", "--format", "json").out)["results"]
    assert (baseline["step_time_ms"], result["step_time_ms"]) == pytest.approx((40, STEP))
    assert (result["comparison"]["speedup"], result["step_ms"]["median"]) == pytest.approx((SPEEDUP, 60))


def test_history_and_compare(drifted, cli):
    assert "32.4" in numbers(cli("history", "--config", "2").out)
    other = structs.replace(made_up.run(made_up.result([81, 81, 81, 90, 99], batch_size=4, args={"ms": 30})), id="b")
    other.folder = str(Path("profkit-runs/b").absolute())
    Path(other.folder).mkdir()
    store.save(other)
    *_, result = json.loads(cli("compare", other.folder, drifted.folder, "--format", "json").out)["results"]
    assert (result["step_time_ms"], result["comparison"]["speedup"]) == pytest.approx((STEP, 81 / STEP))


def test_tensorboard(drifted):
    from tensorboard.compat.proto.event_pb2 import Event  # TensorBoard's own reader would import TensorFlow.

    tensorboard.write_events(drifted)
    (file,) = Path(drifted.folder, drifted.results[1].folder).glob("events.*")
    records, values = io.BytesIO(file.read_bytes()), {}
    while header := records.read(12):
        event = Event.FromString(records.read(int.from_bytes(header[:8], "little") + 4)[:-4])
        values |= {each.tag: each.simple_value for each in event.summary.value}
    assert {name: values[f"summary/{name}"] for name in FIGURES} == pytest.approx(FIGURES)
    assert FIGURES.keys() <= set(tensorboard.COLUMNS) and "step_ms_median" not in tensorboard.COLUMNS


def test_mlflow(drifted, tracked):
    from mlflow import MlflowClient

    uri = f"sqlite:///{tracked.folder}/mlflow.db"
    with mlflow.Tracker(uri) as tracker:
        tracker.upload(drifted, "one figure")
    for run_id in (drifted.mlflow.parent_run_id, drifted.results[1].mlflow_run_id):
        metrics = MlflowClient(uri).get_run(run_id).data.metrics
        assert {name: metrics[name] for name in FIGURES} == pytest.approx(FIGURES)


def test_why_gives_a_baseline_the_same_times_beside_every_config():
    copy_runs()
    stored = load_run("one")
    group = [measurement_of(stored.results[0]) for _ in range(3)]
    for each, (ms, faults) in zip(group, [(100, 60_000), (20, 0), (200, 60_000)], strict=True):
        block = made_up.block([ms] * 3, page_faults=faults, system_s=faults * 2e-6)
        each.trials = [made_up.trial([block], at) for at in range(5)]
    results = with_analyses(structs.replace(stored, results=results_of(group, 2)[0]), group)
    first, second = ({change.name: change.before_ms for change in each.comparison.why} for each in results[1:])
    shared = first.keys() & second.keys()
    assert shared and all(first[name] == second[name] for name in shared)
