from support import made_up
from support.program import codes
from support.stored import copy_runs

from profiler_kit import load_run
from profiler_kit.analysis.results import results_of
from profiler_kit.core.measurement import Observation
from profiler_kit.tracking.export import write_files


def test_a_result_stays_as_it_is_while_its_measurement_grows():
    measurement = made_up.measurement([made_up.trial([made_up.block([10.0])])])
    ((result,), _) = results_of([measurement], 2)
    measurement.trials[0].blocks.append(made_up.block([30.0]))
    measurement.trials.append(made_up.trial([]))
    assert [len(trial.blocks) for trial in result.trials] == [1]


def test_what_was_observed_is_said_once_and_survives_storing():
    seen = [Observation("concurrent_run")] * 2 + [Observation("not_inspected", "trace", "Disk full")]
    result = made_up.changed(made_up.result([10.0]), observations=seen)
    assert (codes(result), result.findings[1].message) == (
        ["concurrent_run", "not_inspected"],
        "No trace was captured: Disk full",
    )
    assert made_up.changed(result, observations=seen[:1]).findings == result.findings


def test_a_watched_runs_advice_names_no_option_of_run():
    copy_runs()
    write_files(run := load_run("watched"))
    (advice,) = [finding.message for finding in run.results[0].findings if finding.code == "heavy_optimizer"]
    assert "fused=True" in advice and "--" not in advice
