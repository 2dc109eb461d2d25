import json
from pathlib import Path

import pytest
from support.program import codes

from profiler_kit import ProfkitError
from profiler_kit.core import catalog
from profiler_kit.core.config import Config
from profiler_kit.runtime.worker import builders

# torchvision's published counts, and ours.
PARAMETERS = {
    "alexnet": 61_100_840, "vgg11": 132_863_336, "inception_v3": 23_834_568, "resnet50": 25_557_032,
    "resnext101": 88_791_336, "wide_resnet50_2": 68_883_240, "mnasnet0_5": 2_218_512, "squeezenet1_0": 1_248_424,
    "mobilenet_v2": 3_504_872, "shufflenet": 2_278_604, "densenet121": 7_978_856, "unet": 31_037_698,
}  # fmt: skip


@pytest.mark.parametrize("name", catalog.BUILT_IN["torch"])
def test_every_built_in_model_trains_all_its_weights(name):
    import torch

    source = catalog.source_of(name)
    with torch.device("meta"):
        workload = builders.build(builders.find_builder(source), source, Config(model=name, batch_size=2))
        workload.loss(workload.model, workload.batch).backward()
    weights = list(workload.model.parameters())
    assert all(weight.grad is not None for weight in weights)
    if name in PARAMETERS:
        assert sum(weight.numel() for weight in weights) == PARAMETERS[name]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("unet", {"input_shape": "3,16,16", "arg": {"width": 4}}),
        ("unet3d", {"input_shape": "4,16,16,16", "arg": {"width": 4}, "batch_size": 2}),
        ("cropnet", {"arg": {"width": 4}}),
        ("ResNet18", {"input_shape": "3,64,64"}),
        ("timm:test_resnet", {"input_shape": "3,64,64"}),
    ],
)
def test_image_models_run_in_channels_last(measure, name, options):
    (result,) = measure(name, channels_last=True, **options).results
    assert result.status == "ok", result.traceback
    layouts = result.applied["layouts"]  # For the smallest volumes torch uses a kernel that has one layout only.
    assert layouts["channels_last"] > layouts.get("channels_first", 0)


def test_gpt_counts_tokens(measure):
    (result,) = measure("gpt", arg={"depth": 1, "width": 16, "seq_len": 8, "vocab": 50}).results
    assert result.tokens_per_s == pytest.approx(8 * result.samples_per_s)
    assert result.applied["optimizer"] == "AdamW"
    assert "flops_incomplete" not in codes(result)


def test_a_hugging_face_model_needs_only_its_config(measure):
    Path("tiny").mkdir()
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "n_layer": 1, "n_head": 2, "n_embd": 16}
    Path("tiny/config.json").write_text(json.dumps(config | {"vocab_size": 64, "n_positions": 32}))
    (result,) = measure(f"hf:{Path('tiny').absolute()}", arg={"seq_len": 16}).results
    assert (result.status, result.tokens_per_step) == ("ok", 4 * 16), result.traceback


def test_a_torchvision_detector_brings_its_own_losses(measure):
    (result,) = measure(":detector", batch_size=2, steps=1, warmup=0).results
    assert (result.status, result.samples_per_step) == ("ok", 2), result.traceback


def test_all_is_a_survey_without_baselines(measure):
    results = measure("all", dry_run=True).results
    assert [(result.config.model, result.baseline) for result in results] == [
        (n, None) for n in catalog.BUILT_IN["torch"]
    ]


def test_a_shape_that_the_model_cannot_take_is_bad_usage_and_leaves_no_run(measure):
    with pytest.raises(ProfkitError, match="multiples of 16"):
        measure("unet", input_shape="3,20,20")
    assert not list(Path("profkit-runs").iterdir())
