"""Settings that are applied to a loop from outside."""

import inspect

import pytest
from support import settled
from support.hooked import follow_loop

torch = pytest.importorskip("torch")


def train(settings, **arguments):
    watched = follow_loop(settled.training, settings=settings, **arguments)
    return watched.run.results[0], watched.returned


def without_effect(result):
    return " ".join(finding.message for finding in result.findings if finding.code == "setting_had_no_effect")


def assert_close(found, expected, tolerance):
    for ours, theirs in zip(found["weights"], expected["weights"], strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance)


def line_of(text):
    lines, first = inspect.getsourcelines(settled.training)
    return next(f"settled.py:{first + index}" for index, line in enumerate(lines) if text in line)


def test_settings_hold_from_the_first_call_and_the_recipe_names_the_lines():
    settings = {"precision": "bf16", "memory_format": "channels_last", "optimizer": "fused", "workers": 1}
    result, got = train(settings)
    assert set(got["seen"]) == {(torch.bfloat16, True)} and not without_effect(result)
    assert {name: getattr(result.config, name) for name in settings} == settings
    assert (result.applied["dtypes"], result.applied["num_workers"]) == ({"bfloat16": 2}, 1)
    assert f"# {line_of('call(batch)')}" in [line.replace("tests/support/", "") for line in result.recipe]
    assert "    output = model.forward(batch) if by_name else call(batch).float()" in result.recipe
    assert "model.to(memory_format=torch.channels_last)" in result.recipe


def test_bf16_trains_exactly_as_the_scripts_own_autocast_would():
    assert train({"precision": "bf16"})[1] == train({}, own=["bf16"])[1]


def test_a_checkpoint_that_enters_our_autocast_again_is_not_the_scripts_own():
    assert not without_effect(train({"precision": "bf16"}, own=["checkpoint"])[0])


def test_a_model_called_by_name_has_them_from_its_second_call():
    result, got = train({"precision": "bf16"}, by_name=True)
    assert [dtype for dtype, _ in got["seen"]] == [torch.float32] + 11 * [torch.bfloat16]
    assert not without_effect(result)


def test_a_model_that_is_made_later_gets_them_too():
    assert follow_loop(settled.folds, settings={"precision": "bf16"}).returned[9:] == 7 * [torch.bfloat16]


def test_fp16_scales_the_loss_and_the_script_sees_true_gradients_though_it_accumulates():
    (_, plain), (result, scaled) = train({}, every=3), train({"precision": "fp16"}, every=3)
    assert scaled["norms"][2:] == pytest.approx(plain["norms"][2:], rel=0.1) and not without_effect(result)
    assert result.recipe[-1].startswith("# no edit gives --precision: fp16 needs a torch.amp.GradScaler")


def test_a_fused_optimizer_that_resumes_in_another_layout_trains_the_same_weights():
    result, got = train({"optimizer": "fused", "memory_format": "channels_last"}, resumed=True)
    assert_close(got, train({}, resumed=True)[1], 1e-5)
    assert not without_effect(result)


def test_the_scripts_own_scaler_and_compile_work_beside_ours():
    result, got = train({"optimizer": "fused", "memory_format": "channels_last"}, own=["fp16", "compile"])
    assert_close(got, train({}, own=["fp16", "compile"])[1], 1e-3)
    assert (result.applied["layouts"], result.applied["graph_breaks"]) == ({"channels_last": 1}, 0)
    assert not without_effect(result)


def test_no_workers_drops_the_options_that_need_some():
    result, _ = train({"workers": 0}, own=["workers"])
    assert result.applied["num_workers"] == 0


@pytest.mark.parametrize(
    ("settings", "arguments", "said"),
    [
        ({"precision": "bf16"}, {"own": ["bf16"]}, "already uses bf16 autocast (settled.py:"),
        ({"precision": "fp32"}, {"own": ["bf16"]}, "overrides --precision fp32 with its own bf16"),
        ({"precision": "bf16"}, {"own": ["fp16"]}, "overrides --precision bf16 with its own fp16"),
        ({"memory_format": "channels_last"}, {"own": ["channels_last"]}, "already uses channels_last"),
        ({"memory_format": "channels_first"}, {"own": ["channels_last"]}, "overrides --memory-format"),
        ({"compile": "on"}, {"own": ["compile"]}, "already uses torch.compile"),
        ({"compile": "off"}, {"own": ["compile"]}, "overrides --compile off"),
        ({"optimizer": "fused"}, {"own": ["fused"]}, "already uses a fused optimizer"),
        ({"optimizer": "fused"}, {"kind": "RMSprop"}, "no fused form of RMSprop"),
        ({"set": {"cudnn.benchmark": True}}, {}, "NVIDIA GPUs only"),
    ],
)
def test_a_setting_that_did_not_take_effect_says_why(settings, arguments, said):
    result, _ = train(settings, **arguments)
    assert said in without_effect(result)
    assert (result.applied["no_effect"], result.recipe) == (list(settings), [])


def test_the_scripts_functions_variables_and_later_weights_are_none_the_worse():
    got = follow_loop(settled.after_training, settings={"precision": "fp16"}).returned
    assert got == {"freed": True, "hooked": True, "scores": [1, 1, 1], "late": 0.5}


def test_a_compiled_function_is_out_of_reach_and_that_is_said():
    (result,) = follow_loop(settled.compiled_step, settings={"precision": "bf16"}).run.results
    assert "its compiled function calls the model" in without_effect(result)
    assert result.config.precision == "fp32"


@pytest.mark.parametrize("by_name", [False, True])
def test_a_model_can_still_be_saved_copied_scripted_exported_and_compiled(by_name):
    got = follow_loop(settled.exporting, by_name=by_name).returned
    assert (got["mentions_us"], got["twin"]) == (False, [0.5] * 12)
    assert got["errors"] == pytest.approx([0] * 7, abs=1e-6)
