"""The numerical check of scripts, on cases of its benchmark."""

from pathlib import Path

import pytest
from support.hooked import in_new_process
from support.program import codes, profkit

import profiler_kit

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).parents[2] / "scripts"
DATA = str(SCRIPTS / "same_training" / "data.py")


def checked(name):
    from same_training import cases, forked

    case = next(each for each in cases.HARMFUL + cases.SOUND if each.name == name)
    return forked.check(case.command, **cases.SETTINGS[case.setting])


@pytest.mark.parametrize(
    ("name", "ok", "said"),
    [
        ("shared_offset_in_late_validation-workers", False, "share the offset of a file"),
        ("copied_generator-workers", False, "draws of dataset.rng repeat"),
        ("persistent_workers_miss_the_epoch-persistent", False, "from the second epoch on"),
        ("augmented_stream_not_sharded-workers", False, "320 samples, where the baseline's had 160"),
        ("replay_buffer-one_worker", False, "changes dataset.memory"),
        ("position_angles_behind_zeros-bf16", False, "After 4 updates, model.mix.0.weight"),
        ("targets_with_a_large_offset-bf16", None, "its loss was"),
        ("gradients_in_another_layout-fused", False, "After 1 update, model.0.weight"),
        ("average_through_a_reshape-channels_last", False, "average['weight'] had not changed"),
        ("blocks_update_a_large_buffer-checkpointing", False, "updated twice"),
        ("augmentation_ends_in_a_later_epoch-persistent", None, "changes dataset.noise"),
        ("blocks_track_a_range_for_quantizing-checkpointing", False, "model.0.largest had changed 2 times"),
        ("teacher_pass_before_backward-checkpointing", False, "gradients off"),
        ("classes_weighted_by_what_was_read-workers", None, "changes dataset.tally, which methods.py:"),
        ("temperatures_with_a_loss_by_hand-bf16", None, "has steps of 2 there"),
        ("pruned_late_through_a_flat_view-channels_last", None, "the write is lost"),
        ("cache_whose_size_is_printed-workers", True, ""),
        ("temperatures_with_the_mean_added_in_float32-bf16", True, ""),
        ("batches_by_length-persistent", True, ""),
        ("low_rank_adapters-bf16", True, ""),
        ("unseeded_generator-workers", True, ""),
        ("augmented_sharded_stream-workers", True, ""),
        ("classifier-checkpointing", True, ""),
        ("spectral_norm-checkpointing", True, ""),
        ("transformer-bf16", True, ""),
        ("own_autocast-channels_last", True, ""),
    ],
)
def test_harmful_settings_are_named_and_sound_ones_pass(name, ok, said):
    found = in_new_process(checked, name)
    assert (found.ok, said in found.message) == (ok, True), found


def passes_in_bf16():
    from same_training import forked

    return forked.check(["train.py"], precision="bf16").ok


def test_a_regression_loss_can_still_be_scripted():
    Path("train.py").write_text("""
import torch
model, loss = torch.nn.Linear(2, 2), torch.jit.script(torch.nn.MSELoss())
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    loss(model(torch.ones(1, 2)), torch.ones(1, 2)).backward()
    optimizer.step()
""")
    assert in_new_process(passes_in_bf16)


def passes_with_sdpa():
    from same_training import forked

    found = forked.check(["train.py"], attention="sdpa")
    return found.ok or found.message


def test_hugging_faces_eager_attention_agrees_with_the_kernel():
    Path("train.py").write_text("""
import torch, transformers
config = transformers.GPT2Config(vocab_size=9, n_embd=8, n_layer=1, n_head=2, attn_implementation="eager")
model = transformers.GPT2LMHeadModel(config)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for tokens in torch.randint(9, (3, 2, 6)):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
""")
    assert in_new_process(passes_with_sdpa) is True


def gradients_of(scale):
    from same_training import forked

    from profiler_kit.core.config import script_config
    from profiler_kit.core.training_sample import Sampling

    found = forked.take(["train.py", scale], script_config("train.py", script="file"), Sampling())
    return found.first_step["gradients"], found.losses


def test_a_gradscalers_factor_is_taken_out_of_the_loss_and_the_gradients():
    Path("train.py").write_text("""
import sys, torch
model, scaler = torch.nn.Linear(2, 2), torch.amp.GradScaler("cpu", float(sys.argv[1]))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    scaler.scale(model(torch.ones(1, 2)).square().sum()).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
""")
    gradients, losses = in_new_process(gradients_of, "1")
    assert gradients and losses and in_new_process(gradients_of, "64") == (gradients, losses)


def bits_of(name):
    from same_training import forked

    from profiler_kit.core.config import script_config
    from profiler_kit.core.training_sample import Sampling

    return forked.take(["train.py", name], script_config("train.py", script="file"), Sampling()).bits


@pytest.mark.parametrize(("name", "bits"), [("plain", 16), ("autocast", 7), ("half", 10)])
def test_a_script_is_allowed_the_rounding_of_its_own_precision(name, bits):
    Path("train.py").write_text("""
import sys, torch
dtype = torch.float16 if "half" in sys.argv else torch.float32
model = torch.nn.Linear(2, 2, dtype=dtype)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    with torch.autocast("cpu", torch.bfloat16, enabled="autocast" in sys.argv):
        loss = model(torch.ones(1, 2, dtype=dtype)).sum()
    loss.backward()
    optimizer.step()
""")
    assert in_new_process(bits_of, name) == bits


def test_a_workloads_workers_are_checked_and_the_extent_is_stored(measure):
    result = measure(":loading", workers=[0, 2], arg={"sample_ms": 0}).results[1]
    compared = result.numerics.compared
    assert (result.numerics.ok, compared.updates, compared.epochs > 1) == (True, 24, True)
    assert "data_differs" not in codes(result)


def test_watch_does_not_train_with_a_setting_that_changes_the_data():
    done = profkit("watch", "--no-mlflow", "--workers", "2", DATA, "copied_generator", cwd=".")
    assert (done.returncode, "dataset.rng" in done.stderr, Path("profkit-runs").exists()) == (2, True, False)


def test_watch_names_a_config_that_cannot_run():
    Path("train.py").write_text("""
import torch
model = torch.nn.Conv2d(2, 2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for _ in range(3):
    model(torch.ones(1, 2, 2, 2)).view(-1).sum().backward()
    optimizer.step()
""")
    done = profkit("watch", "--no-mlflow", "--channels-last", "train.py", cwd=".")
    assert "The baseline runs here, and this config does not: The model calls .view()" in done.stderr
    assert (done.returncode, "stopped measuring" in done.stderr) == (1, False)


def test_watch_checks_again_only_when_something_has_changed():
    from profiler_kit.core.config import Plan
    from profiler_kit.measure.commands.watching import check
    from profiler_kit.measure.request import scripts
    from profiler_kit.measure.request.study import ScriptCall
    from profiler_kit.measure.schedule.jobs import Job

    def stored(arguments, workers):
        call = ScriptCall("train.py", arguments)
        config = scripts.config_of(call, {"workers": workers}, script="file")
        measurement = check.Measurement(config=config, plan=Plan())
        job = Job(config, scripts.source_of(call, config, torchrun=False), measurement, call=call)
        return check._passed_before(job, Path("profkit-runs"))

    Path("train.py").write_text(Path(DATA).read_text())
    done = profkit("watch", "--no-mlflow", "--no-trace", "--workers", "1", "train.py", "plain", cwd=".")
    assert done.returncode == 0 and profiler_kit.load_run().results[0].numerics.ok, done.stderr
    assert stored(["plain"], 1) and not stored(["plain"], 2) and not stored(["cached"], 1)
    Path("train.py").write_text(Path(DATA).read_text() + "# changed")
    assert not stored(["plain"], 1)
