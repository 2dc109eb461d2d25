"""The Paddle backend, in real workers."""

import pytest
from support.program import PADDLE_TOYS, codes

from profiler_kit import ProfkitError

CONVNET = f"{PADDLE_TOYS}:convnet"


def test_modes_and_layouts_are_read_back_checked_and_traced(measure):
    run = measure(CONVNET, framework="paddle", compile="off,on", memory_format="nchw,nhwc", trace=True)
    assert [(result.status, result.message) for result in run.results] == [("ok", None)] * 4
    for result in run.results:
        config, found = result.config, result.analysis
        assert (list(result.applied["layouts"]), result.applied["graphs"]) == (
            [config.memory_format],
            config.compile == "on",
        )
        assert (result.parameters, result.flops_per_step) == (27 * 8 + 8 + 16 + 90, 2 * 4 * (2 * 64 * 8 * 27 + 3 * 80))
        memory = result.tensor_memory
        assert (memory.parameters_bytes, memory.gradients_bytes, memory.peak_bytes) == (4 * 330, 4 * 330, None)
        assert config.is_reference or result.numerics.ok, result.numerics
        assert (found.steps, found.dropped_events) == (3, 0)
        assert {("convolution", "forward"), ("convolution", "backward")} <= {(k.kind, k.phase) for k in found.kinds}
    assert next(module for module in run.results[0].analysis.modules if module.type == "Conv2D").forward_ms > 0


def test_phases_are_marked(measure):
    (result,) = measure(CONVNET, framework="paddle", arg={"forward_ms": 100}).results
    assert result.phase_ms["forward"] >= 100 > result.phase_ms["backward"] + result.phase_ms["update"]


def test_amp_on_a_cpu_is_unsupported_rather_than_float32(measure):
    run = measure(CONVNET, framework="paddle", precision="fp32,fp16,bf16-true")
    assert [(result.status, bool(result.step_ms)) for result in run.results] == [
        ("ok", True),
        *[("unsupported", False)] * 2,
    ]


def test_knobs_are_read_back_and_inert_ones_say_so(measure):
    knobs = {"FLAGS_max_inplace_grad_add": 8, "build_strategy.fuse_bn_act_ops": True, "amp.black_list": "[relu]"}
    (result,) = measure(CONVNET, framework="paddle", compile="on", set=knobs).results
    assert (result.applied["FLAGS_max_inplace_grad_add"], codes(result).count("setting_had_no_effect")) == (8, 2)
    assert measure(CONVNET, framework="paddle", set={"FLAGS_no_such": 1}).results[0].status == "unsupported"
    with pytest.raises(ProfkitError, match=r"Did you mean amp\.black_list"):
        measure(CONVNET, framework="paddle", set={"amp.blacklist": "relu"})


def test_running_out_of_memory_is_a_row(measure):
    run = measure(CONVNET, framework="paddle", arg={"fault": ["none", "memory"]})
    assert [result.status for result in run.results] == ["ok", "out_of_memory"]


def test_a_variant_that_computes_something_else_is_caught(measure):
    run = measure(CONVNET, framework="paddle", memory_format="nchw,nhwc", arg={"fault": "wrong_in_nhwc"})
    assert "numerics_differ" in codes(run.results[1])


def test_a_bare_model_runs_inference(measure):
    (result,) = measure(f"{PADDLE_TOYS}:bare", framework="paddle", input_shape="4", inference=True).results
    assert (result.status, result.input_shapes, result.phase_ms["backward"]) == ("ok", [[4, 4]], None)
    with pytest.raises(ProfkitError, match="Give --framework paddle"):
        measure(f"{PADDLE_TOYS}:bare", input_shape="4")


def test_resnet50_takes_any_channels_in_either_layout(measure):
    arg = {"input_channels": 4, "width": 4}
    run = measure("resnet50", framework="paddle", memory_format="nchw,nhwc", input_shape="3,64,64", arg=arg, steps=1)
    assert [result.input_shapes[0] for result in run.results] == [[4, 4, 64, 64], [4, 64, 64, 4]]
    assert run.results[1].numerics.ok
