"""Both Keras backends, in real workers. This process imports neither."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.program import KERAS_TOYS, codes

import profiler_kit
from profiler_kit import ProfkitError, analyze
from profiler_kit.reports import markdown, runs

both = pytest.mark.parametrize("framework", ["tensorflow", "keras-torch"])
CONVNET = f"{KERAS_TOYS}:convnet"
# A 3x3 convolution from 3 to 8 channels on 8x8, whose input needs no gradient, and a dense layer of 8 by 10.
FLOPS = 4 * (2 * 2 * 27 * 8 * 64 + 3 * 2 * 80)


def statuses(run):
    return [(result.status, result.message) for result in run.results]


@both
def test_eager_phases_are_marked_within_the_step(measure, framework):
    arg = {"forward_ms": 60, "update_ms": 120}
    (result,) = measure(f"{KERAS_TOYS}:sleeper", framework=framework, compile="off", arg=arg).results
    forward, backward, update = result.phase_ms.values()
    assert (forward >= 60, update >= 120, backward < forward < update, result.phase_estimate) == (
        True,
        True,
        True,
        None,
    )
    assert forward + backward + update == pytest.approx(result.step_ms.median)


@both
def test_precisions_and_layouts_are_read_back_checked_and_traced(measure, framework):
    axes = {"precision": "fp32,bf16", "memory_format": "nhwc,nchw"}
    run = measure(CONVNET, framework=framework, compile="off", trace=True, **axes)
    assert statuses(run) == [("ok", None)] * 4
    for result in run.results:
        config = result.config
        assert (list(result.applied["dtypes"]), list(result.applied["layouts"])) == (
            [config.dtype],
            [config.memory_format],
        )
        assert (result.flops_per_step, result.parameters) == (FLOPS, 27 * 8 + 8 + 16 + 90)
        assert config.is_reference or result.numerics.ok, result.numerics
    found = run.results[0].analysis
    assert found.steps == 3 and {"forward", "backward", "update"} <= found.phase_ms.keys()
    assert next(module for module in found.modules if module.name == "conv").forward_ms > 0
    assert {("convolution", "forward"), ("convolution", "backward")} <= {(k.kind, k.phase) for k in found.kinds}


def test_a_tensorflow_graph_is_timed_whole_and_its_phases_are_labelled_estimates(measure):
    run = measure(CONVNET, framework="tensorflow", compile="on,xla", batch_size=1024, trace=True)
    assert statuses(run) == [("ok", None)] * 2
    for result, xla in zip(run.results, (False, True), strict=True):
        assert list(result.trials[0].blocks[0].phase_ms) == ["step"]
        assert sum(result.phase_ms.values()) == pytest.approx(result.step_ms.median)
        assert (result.applied["graphs"], result.applied["xla"], result.numerics.ok) == (1, xla, True)
        assert result.phase_estimate and result.analysis.operators
    assert "are estimates" in markdown.render(runs.describe(run))

    graph = run.results[0]
    conv = next(module for module in graph.analysis.modules if module.name.endswith(".conv"))
    assert conv.forward_ms > 0 and conv.backward_ms > 0
    assert json.loads(gzip.decompress(Path(graph.trace).read_bytes()))["traceEvents"]
    (xspace,) = Path(graph.trace).parent.rglob("*.xplane.pb")
    assert analyze(xspace).traces[0].operators == graph.analysis.operators


def test_keras_on_torch_compiles(measure):
    (result,) = measure(CONVNET, framework="keras-torch", compile="on", trace=True).results
    assert (result.status, result.applied["graphs"], result.compile_s > 0) == ("ok", 1, True), result.message
    assert result.phase_estimate and result.analysis.steps == 3
    assert not {"graph_breaks", "recompiled", "not_inspected", "setting_had_no_effect"} & set(codes(result)), (
        result.findings
    )


@both
def test_a_scaled_update_moves_the_weights_as_a_float32_one_does(measure, framework, tmp_path):
    options = {"compile": "off", "precision": "fp32,fp16", "numerics": False, "arg": {"folder": str(tmp_path)}}
    run = measure(f"{KERAS_TOYS}:noting_weights", framework=framework, **options)
    assert [result.applied["loss_scaling"] for result in run.results] == [False, True]
    plain, scaled = (np.loadtxt(name) for name in ("float32", "mixed_float16"))
    assert np.abs(plain[-1] - plain[0]).max() > 1e-3
    assert scaled[-1] - scaled[0] == pytest.approx(plain[-1] - plain[0], abs=2e-4)


@both
def test_skipped_updates_are_not_counted(measure, framework):
    (result,) = measure(CONVNET, framework=framework, precision="fp16", arg={"gain": 1e20}).results
    assert (result.status, result.skipped_updates, result.step_ms) == ("error", 3, None)


@both
def test_each_fault_is_a_row(measure, framework):
    faults = ["none", "memory", "raise", "nan", "frozen"]
    run = measure(CONVNET, framework=framework, arg={"fault": faults}, numerics=False)
    assert [result.status for result in run.results] == ["ok", "out_of_memory", "error", "error", "error"]
    said = zip(run.results[2:], ("my own bug", "not finite", "no trainable"), strict=True)
    assert all(words in result.message for result, words in said), statuses(run)


@both
def test_a_variant_that_computes_something_else_is_caught(measure, framework):
    run = measure(CONVNET, framework=framework, precision="fp32,bf16", arg={"fault": "wrong_in_bf16"})
    assert "numerics_differ" in codes(run.results[1])


@both
def test_a_compiled_model_brings_its_loss_and_optimizer(measure, framework):
    run = measure(f"{KERAS_TOYS}:compiled", framework=framework, memory_format="nhwc,nchw,mkldnn")
    assert [result.status for result in run.results] == ["ok", "unsupported", "unsupported"], statuses(run)
    assert (run.results[0].applied["optimizer"], run.results[0].input_shapes) == ("RMSprop", [[4, 8, 8, 3], [4]])
    assert "`memory_format` parameter" in run.results[1].message


@both
def test_inference(measure, framework):
    run = measure(CONVNET, framework=framework, inference=True, precision="fp32,bf16-true")
    assert statuses(run) == [("ok", None)] * 2
    plain, cast = run.results
    assert (plain.phase_ms["backward"], plain.flops_per_step, cast.numerics.ok) == (
        None,
        4 * (2 * 27 * 8 * 64 + 160),
        True,
    )


def test_an_exact_spelling_chooses_the_framework(cli):
    done = cli("run", "-m", "ResNet50,resnet50,lraspp,xception", "--device", "cpu", "--dry-run", "--format", "json")
    configs = json.loads(done.out)["configs"]
    assert [(config["model"], config["framework"], config["compile"]) for config in configs] == [
        ("ResNet50", "tensorflow", "on"),
        ("resnet50", "torch", "off"),
        ("lraspp", "keras-torch", "off"),
        ("Xception", "tensorflow", "on"),
    ]


@pytest.mark.parametrize(("model", "framework"), [("lraspp", "keras-torch"), ("MobileNetV3Small", "tensorflow")])
def test_built_in_models_train(measure, model, framework):
    (result,) = measure(model, framework=framework, compile="off", batch_size=2, input_shape="3,64,64", steps=1).results
    assert (result.status, result.input_shapes[0]) == ("ok", [2, 64, 64, 3]), result.message


def test_unet_is_the_same_network_in_every_framework(measure):
    run = measure("unet", framework="torch,tensorflow,keras-torch", arg={"width": 4}, input_shape="3,32,32")
    assert statuses(run) == [("ok", None)] * 3
    assert len({(result.parameters, result.flops_per_step, result.applied["threads"]) for result in run.results}) == 1
    assert "tensorflow: channels_last, compile on, 1 thread" in markdown.render(runs.describe(run))


def test_a_model_from_another_framework_names_the_option(measure):
    with pytest.raises(ProfkitError, match="--framework torch"):
        measure(":convnet", framework="keras-torch")
    with pytest.raises(ProfkitError, match="--framework tensorflow or --framework keras-torch"):
        measure(f"{KERAS_TOYS}:compiled", input_shape="3,8,8")
    with pytest.raises(ProfkitError, match="Give --framework torch"):
        measure("gpt", framework="tensorflow")


@both
def test_a_bare_model_gets_inputs_and_targets_of_its_own_structure(measure, framework):
    (result,) = measure(f"{KERAS_TOYS}:two_heads", framework=framework, compile="off").results
    assert (result.status, result.parameters) == ("ok", 7 * 4 + 8 * 3 + 8 * 2), result.message


def test_a_train_step_of_your_own_is_timed_and_nothing_about_it_is_guessed(measure):
    run = measure(f"{KERAS_TOYS}:own_step", framework="tensorflow", compile="off,on")
    assert statuses(run) == [("ok", None)] * 2
    for result in run.results:
        assert (result.flops_per_step, result.phase_ms["backward"], list(result.applied["dtypes"])) == (
            None,
            None,
            ["float32"],
        )
    assert (run.results[1].numerics.ok, "train_step of its own" in markdown.render(runs.describe(run))) == (None, True)


@pytest.mark.parametrize("framework", ["keras-torch", "tensorflow"])
def test_memory_is_split_as_far_as_the_framework_can_tell(measure, framework):
    model = f"{KERAS_TOYS}:convnet"
    (result,) = measure(model, framework=framework, optimizer="adam").results
    (predicted,) = profiler_kit.memory(model, framework=framework, optimizer="adam", device="cpu").results
    memory, weights = result.tensor_memory, 4 * result.parameters
    assert (memory.parameters_bytes, memory.gradients_bytes) == (weights, weights)
    assert memory.optimizer_bytes == pytest.approx(2 * weights, abs=16) and 0 < result.mfu < 1
    if framework == "tensorflow":
        assert (memory.peak_bytes, predicted.status) == (None, "unsupported")
        assert "does not show each tensor" in result.unavailable["tensor_memory"]
    else:
        assert predicted.tensor_memory.peak_bytes == pytest.approx(memory.peak_bytes, rel=0.05)
        assert memory.modules and not any("_torch_params" in each.name for each in memory.tensors)


@pytest.mark.slow
def test_tensorflow_lists_only_the_cards_that_this_process_may_see():
    """With a default config, listing would give `cuda:1` and the hidden first card the same name."""
    program = """
import tensorflow as tf
from profiler_kit.runtime.backends.keras_tensorflow import device
tf.config.get_visible_devices = lambda kind: ["the second card"]
real, configs = device.device_lib.list_local_devices, []
device.device_lib.list_local_devices = lambda config=None: configs.append(config) or real(config)
device.cards()
assert configs == [device.context.context().config]
"""
    subprocess.run([sys.executable, "-c", program], check=True)
