import pytest
from support.hooked import follow_loop, watched
from support.loops import BACKWARD, DATA, FORWARD, OTHER, PHASES, UPDATE
from support.program import codes


@pytest.mark.parametrize("loop", ["plain", "closure", "clipping"])
def test_each_phase_gets_its_own_time(loop):
    (result,) = watched(loop).results
    assert result.phase_ms == PHASES
    assert (result.timed_steps, result.config.batch_size, result.config.precision) == (30 - 1 - 5, 4, "fp32")
    assert result.samples_per_s == pytest.approx(4000 / sum(PHASES.values()))
    (advice,) = [finding.message for finding in result.findings if finding.code == "input_bound"]
    assert "39%" in advice and "num_workers=2" in advice


def test_a_step_is_one_update_however_many_batches_it_takes():
    (result,) = watched("plain", every=2).results
    assert result.phase_ms == PHASES | {"data": 2 * DATA, "forward": 2 * FORWARD, "backward": 2 * BACKWARD}
    assert (result.config.batch_size, result.samples_per_step) == (4, 8)


def test_validation_is_left_out_and_said():
    run = watched("plain", validate=True)
    assert (run.results[0].phase_ms, run.results[0].samples_per_step) == (PHASES, 4)
    assert run.results[0].validation_ms_per_step == pytest.approx(2 * 5 * (DATA + FORWARD) / 24)


@pytest.mark.parametrize("teachers", [0, 1])
def test_without_a_loader_a_teacher_is_forward_and_validation_is_not(teachers):
    run = watched("without_loader", teachers=teachers)
    (result,) = run.results
    assert result.phase_ms == {"forward": (1 + teachers) * FORWARD, "backward": BACKWARD, "update": UPDATE, "other": 0}
    assert (result.samples_per_s, result.config.batch_size) == (pytest.approx(4000 / result.step_ms.mean), 4)
    assert result.trials[0].totals.evaluation_ms == (0 if teachers else FORWARD)


@pytest.mark.parametrize("stream", [False, True])
def test_a_short_last_batch_counts_for_what_it_holds(stream):
    (result,) = watched("plain", {"warmup": 10}, samples=41, stream=stream).results
    assert result.samples_per_s == pytest.approx(1000 * 41 / (11 * sum(PHASES.values())))


def test_a_loader_with_workers_is_counted_and_warmed_up_past_what_it_reads_ahead():
    (result,) = watched("plain", samples=41, num_workers=1, prefetch_factor=9, persistent_workers=True).results
    assert (result.trials[0].warm_up.steps, result.trials[0].totals.samples) == (10, 2 * 41)
    assert (result.applied["num_workers"], result.phase_ms["data"]) == (1, 0)


def test_a_forward_that_runs_again_during_backward_is_backward():
    assert watched("checkpointed").results[0].phase_ms == PHASES | {"backward": FORWARD + BACKWARD}


@pytest.mark.parametrize("critic_steps", [1, 5])
def test_the_optimizer_that_updates_most_often_makes_the_steps(critic_steps):
    (result,) = watched("adversarial", critic_steps=critic_steps).results
    assert result.step_ms.mean == pytest.approx(DATA + (1 + 1 / critic_steps) * (FORWARD + BACKWARD + UPDATE), rel=0.01)
    assert result.samples_per_step == 4
    for phase, ms in (("forward", FORWARD), ("backward", BACKWARD), ("update", UPDATE)):
        assert result.phase_parts_ms[phase] == pytest.approx({"critic": ms, "generator": ms / critic_steps}, rel=0.03)


@pytest.mark.parametrize(
    ("what", "more", "samples"),
    [
        ("pseudo_labels", {"data": DATA, "forward": FORWARD}, 8),
        ("momentum_encoder", {"forward": FORWARD}, 4),
        ("acting", {"forward": FORWARD}, 4),
        ("validation_of_a_copy", {}, 4),
        ("statistics", {}, 4),
        ("validation_in_train_mode", {}, 4),
        ("validation_with_gradients", {}, 4),
    ],
)
def test_what_every_step_needs_is_kept_and_validation_is_not(what, more, samples):
    (result,) = watched("between_steps", what=what).results
    assert result.phase_ms == {name: ms + more.get(name, 0) for name, ms in PHASES.items()}
    assert (result.config.batch_size, result.samples_per_step) == (4, samples)


def test_batches_from_a_cache_are_counted_at_the_model():
    assert watched("cached").results[0].samples_per_step == 4


def test_measuring_goes_on_after_an_update_that_raised():
    assert watched("failing_update").results[0].timed_steps == 30 - 1 - 5 - 1


def test_a_model_of_bare_tensors_has_a_forward():
    assert watched("bare_tensors").results[0].phase_ms["forward"] == FORWARD


@pytest.mark.parametrize("fused", [False, True])
def test_skipped_updates_are_counted_and_not_timed(fused):
    (result,) = watched("scaled", fused=fused).results
    assert (result.skipped_updates, result.step_ms.mean) == (3, DATA + FORWARD + BACKWARD)
    assert result.config.precision == "fp16" and "updates_skipped" in codes(result)


@pytest.mark.parametrize("what", ["module", "function"])
def test_a_compiled_model_keeps_its_whole_graph_and_its_compiling_is_not_timed(what):
    (result,) = watched("compiled", what=what).results
    assert result.phase_ms == PHASES | {"backward": 0, "other": 0}
    assert (result.config.compile, result.trials[0].totals.compiled) == ("on", 1)
    assert "recompiled" in codes(result)


def test_the_trace_has_whole_steps_and_they_are_not_timed():
    run = watched("plain", {"trace": True, "trace_after": 2}, validate=True)  # The first attempt meets validation.
    (result,) = run.results
    assert result.analysis.steps == 3
    assert {"data", "forward", "backward", "update"} <= result.analysis.phase_ms.keys()
    assert {module.name for module in result.analysis.modules} == {"Net", "Net.first", "Net.last", "(loss)"}
    assert result.timed_steps == 30 - 1 - 5 - 3 - 4 - 1
    assert result.phase_ms == PHASES


def test_the_scripts_own_profiler_is_left_alone():
    run = watched("own_profiler", {"trace": True})
    assert run.results[0].trace is None and "a profiler of its own" in run.notes[0]


def test_a_loop_that_ends_early_gives_what_it_has():
    run = watched("plain", {"trace": True}, epochs=1, samples=16)
    assert (run.results[0].timed_steps, run.results[0].phase_ms["other"]) == (3, OTHER)
    assert "ended during warm-up" in run.notes[0]


@pytest.mark.parametrize("inline", [False, True])
def test_a_fetch_between_forward_and_backward_is_not_forward(inline):
    (result,) = watched("fetching_after_forward", inline=inline).results
    assert result.phase_ms == {"forward": FORWARD, "backward": BACKWARD, "update": UPDATE, "other": DATA}


@pytest.mark.parametrize("how", ["forward", "training_step", "function"])
def test_a_pass_that_goes_round_call_is_forward_from_its_start(how):
    assert watched("round_call", how=how).results[0].phase_ms == PHASES | {"forward": 2 * FORWARD}


@pytest.mark.parametrize("batches", [True, False])
@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.parametrize("every", [1, 3])
def test_updates_by_hand_end_the_steps(inline, every, batches):
    (result,) = watched("by_hand", inline=inline, every=every, batches=batches).results
    passes = {"data": every * DATA * batches, "forward": every * FORWARD, "backward": every * BACKWARD}
    assert {"data": 0} | result.phase_ms == PHASES | passes
    assert (result.samples_per_step, result.config.precision) == (4 * every, "fp32")


def test_an_optimizer_inside_backward_is_the_update():
    assert watched("within_backward").results[0].phase_ms == PHASES


@pytest.mark.parametrize("batches", [True, False])
def test_inference_is_timed_batch_by_batch(batches):
    (result,) = watched("inference", batches=batches).results
    waits = {"data": DATA} if batches else {}
    assert result.phase_ms == waits | {"forward": FORWARD, "backward": None, "update": None, "other": OTHER}
    assert (result.config.inference, result.samples_per_step) == (True, 4)


def test_evaluation_before_training_is_not_taken_for_inference():
    (result,) = watched("inference", then_train=True).results
    assert (result.phase_ms, result.config.inference) == (PHASES, False)


def test_a_loop_that_never_updates_hears_of_it_early():
    (warning,) = follow_loop("never_updating").warnings
    assert "16 backward passes" in warning and "--step-fn" in warning


@pytest.mark.parametrize("batch_first", [True, False])
def test_without_a_loader_the_models_inputs_give_samples_tokens_and_accumulation(batch_first):
    (result,) = watched("language", batch_first=batch_first).results
    assert (result.config.batch_size, result.applied["accumulation"]) == (2, 3)
    assert (result.samples_per_step, result.tokens_per_step) == (6, 42)


def test_data_is_split_into_the_epochs_start_and_the_steady_wait():
    (result,) = watched("plain", {"warmup": 9}).results
    assert result.phase_parts_ms["data"] == pytest.approx({"epoch's start": DATA / 10, "steady wait": 0.9 * DATA})
