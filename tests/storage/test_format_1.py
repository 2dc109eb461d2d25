"""What the release of format 1 stored opens whole, and means the same."""

import gzip
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from support.program import ROOT, codes
from support.stored import FORMAT_1, LATER, LATER_NAMES, NAMES, copy_runs, holds

from profiler_kit import history, load_run, resume
from profiler_kit.analysis.results import measurement_of, results_of, with_analyses
from profiler_kit.storage import store
from profiler_kit.tracking.client.digest import digest_of

LATER_FIELDS = {"updates_skipped": None, "validation_ms_per_step": None}
LATER_ADVICE = " Workers can change the data, which `run --workers` will check."


@pytest.mark.parametrize("name", [*NAMES, *LATER_NAMES, "run-v1"])
def test_it_opens_whole(name, cli):
    copy_runs(LATER if name in LATER_NAMES else FORMAT_1)
    shutil.copytree(ROOT / "tests/fixtures/run-v1", "run-v1")
    run = load_run(name)
    assert holds(json.loads(store.encode(run)), json.loads(Path(run.folder, "run.json").read_text()))
    for format in ("table", "json", "csv", "markdown", "html"):
        done = cli("show", name, "--format", format)
        assert (done.code, run.results[0].config.model.partition(":")[0] in done.out.replace("\\", "")) == (0, True)


@pytest.mark.parametrize("name", NAMES)
def test_its_timings_still_give_its_figures_verdicts_and_findings(name):
    copy_runs()
    stored = load_run(name)
    measurements = list(map(measurement_of, stored.results))
    results, best = results_of(measurements, stored.environment["logical_cores"])
    for new, old in zip(results, stored.results, strict=True):
        if (found := new.comparison) and (then := old.comparison):
            # Later releases add fields, and widen an interval that was narrow by luck.
            assert found.low == then.low or found.low <= then.low <= then.high <= found.high
            assert found.step_ms == pytest.approx(old.step_time_ms)
            found.step_ms, found.unclear_because = None, None
            found.note, found.low, found.high = then.note, then.low, then.high
    results = with_analyses(msgspec.structs.replace(stored, results=results), measurements)
    results = [msgspec.structs.replace(each, **LATER_FIELDS) for each in results]
    found, then = msgspec.to_builtins(results), msgspec.to_builtins(stored.results)
    for finding in (each for result in found for each in result["findings"]):
        finding["message"] = finding["message"].replace(LATER_ADVICE, "")
    for result in found + then:
        result["step_time_ms"] = (result["comparison"] or {})["step_ms"] = None
    assert found == then
    assert ([best] if best else []) == stored.best


@pytest.mark.parametrize("release", [FORMAT_1, LATER])
def test_mlflow_knows_it_by_the_digest_that_it_was_uploaded_with(release):
    copy_runs(release)
    for logged in json.loads(gzip.decompress((release / "mlflow.json.gz").read_bytes())):
        assert digest_of(load_run(logged["tags"]["profkit.run_id"])) == logged["tags"]["profkit.digest"]


def test_its_config_keeps_its_series():
    copy_runs()
    assert history("one").sightings[0].series == "64fe59e7ec51fedb6036"


def test_an_interrupted_one_resumes(shared_launcher):
    copy_runs()
    cut = load_run("interrupted")
    cut.environment = {"logical_cores": cut.environment["logical_cores"]}  # Else only its own machine could.
    store.save(cut)
    whole = resume("interrupted")
    found = whole.results[1].comparison
    assert (whole.interrupted, found.verdict, found.rounds, load_run("interrupted")) == (False, "slower", 5, whole)
    assert whole.results[0].trials[0] == cut.results[0].trials[0]
    assert codes(whole.results[0]).count("setting_had_no_effect") == 1
