import json
import shutil
from pathlib import Path

import pytest
from support import made_up

from profiler_kit import ProfkitError, list_runs, load_run
from profiler_kit.storage import store


def stored(id, name=None):
    folder = str(Path("profkit-runs", id).absolute())
    run = made_up.run(made_up.changed(made_up.result([10.0]), trace=f"{folder}/01-toy/trace.json.gz"), id=id)
    run.name, run.folder = name, folder
    Path(run.folder).mkdir(parents=True)
    store.save(run)
    return run


def test_a_run_is_found_by_id_prefix_name_or_path():
    first, latest = stored("20260101-000000-aaaa", name="before"), stored("20260102-000000-bbbb")
    assert load_run() == latest
    for reference in (first.id, "20260101", "before", first.folder, Path(first.folder, "run.json")):
        assert load_run(reference) == first
    with pytest.raises(ProfkitError, match="2 runs start with"):
        load_run("2026")
    with pytest.raises(ProfkitError, match=f"Did you mean {first.id}"):
        load_run("20260101-000000-aaab")


def test_list_runs_gives_the_newest_first_and_filters():
    first, latest = stored("20260101-000000-aaaa", name="before"), stored("20260102-000000-bbbb")
    assert [(entry.id, entry.baseline_step_ms) for entry in list_runs()] == [(latest.id, 10), (first.id, 10)]
    assert [entry.id for entry in list_runs(where={"name": "before"})] == [first.id]


def test_a_failed_save_is_one_note_until_a_save_succeeds():
    run = stored("20260101-000000-aaaa")
    run.notes = ["The run could not be saved in an earlier life."]
    shutil.rmtree(run.folder)
    store.keep(run)
    store.keep(run)
    assert (store.is_unsaved(run), len(run.notes)) == (True, 2)
    Path(run.folder).mkdir()
    store.keep(run)
    assert (store.is_unsaved(run), len(run.notes), load_run()) == (False, 1, run)


def test_a_moved_run_finds_its_trace():
    shutil.move(stored("20260101-000000-aaaa").folder, "moved")
    assert load_run("moved").results[0].trace == str(Path("moved/01-toy/trace.json.gz").absolute())


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:200], "damaged"),
        (lambda text: text.replace('"schema_version":1', '"schema_version":99'), "Upgrade profkit"),
        (lambda text: text.replace('"baseline":null', '"baseline":5'), "does not hold"),
        (lambda text: text.replace('"folder":"01-toy"', '"folder":"../x"'), "outside its own"),
        (lambda text: json.dumps({"traceEvents": []}), "not a profkit run"),
    ],
)
def test_a_damaged_run_is_named_and_hides_no_other(damage, said):
    good, path = stored("20260101-000000-aaaa"), Path(stored("20260102-000000-bbbb").folder, "run.json")
    path.write_text(damage(path.read_text()))
    with pytest.raises(ProfkitError, match=said):
        load_run(path)
    assert [run.id for run in store.entries(Path("profkit-runs"))] == [good.id]
