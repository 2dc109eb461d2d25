"""What a script can save alone, it can save with our settings."""

import pytest
from safetensors.torch import load_file
from support import unharmed
from support.hooked import follow_loop

LAST = {"memory_format": "channels_last"}


def test_every_way_to_save_works_under_all_settings():
    settings = LAST | {"precision": "fp16", "optimizer": "fused", "checkpointing": "on"}
    outcomes, is_channels_last = follow_loop(unharmed.saving, settings=settings).returned
    assert is_channels_last and {way: got for way, got in outcomes.items() if got is not True} == {}


def test_transformers_and_accelerate_save_the_trained_weights():
    weights, names, is_channels_last = follow_loop(unharmed.saving_pretrained, settings=LAST).returned
    assert is_channels_last
    for folder in ("pretrained", "accelerated", "state"):
        saved = load_file(f"{folder}/model.safetensors")
        assert unharmed.values(saved[name] for name in names) == weights


def test_a_state_dict_from_before_the_first_step_follows_the_training():
    watched = follow_loop(unharmed.holding_a_state_dict, settings=LAST)
    assert watched.returned and "2 of the weights keep their layout" in " ".join(watched.run.notes)


def test_a_fused_optimizer_can_load_its_state_in_the_middle_of_the_training():
    ours = follow_loop(unharmed.rolling_back, settings=LAST).returned
    assert ours == pytest.approx(unharmed.rolling_back(), abs=1e-5)
