"""Each case is a training of data.py, models.py or methods.py, and a setting."""

from pathlib import Path
from typing import Any, NamedTuple

SETTINGS: dict[str, dict[str, Any]] = {
    "workers": {"workers": 2},
    "one_worker": {"workers": 1},
    "no_workers": {"workers": 0},
    "persistent": {"persistent_workers": "on"},
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "channels_last": {"memory_format": "channels_last"},
    "fused": {"optimizer": "fused"},
    "checkpointing": {"checkpointing": "on"},
    "compile": {"compile": "on"},
}


class Case(NamedTuple):
    command: list[str]
    setting: str

    @property
    def name(self) -> str:
        return f"{self.command[-1]}-{self.setting}"


def _cases(file: str, table: str, usual: str = "") -> list[Case]:
    """Each word is `training`, or `training:setting,setting`."""
    words = [word.partition(":") for word in table.split()]
    path = str(Path(__file__).with_name(file))
    return [Case([path, name], setting) for name, _, settings in words for setting in (settings or usual).split(",")]


HARMFUL = _cases(
    "data.py",
    """shared_offset shared_offset_rarely_wrong shared_offset_in_validation shared_offset_in_late_validation
    copied_generator:workers,one_worker copied_module_generator copied_torch_generator one_seed_for_all_workers
    counts_its_reads curriculum_in_each_step persistent_workers_miss_the_epoch:persistent stream_not_sharded
    endless_stream_not_sharded augmented_stream_not_sharded stream_shuffled_in_each_worker stream_sharded_for_four
    stream_with_labels_not_sharded replay_buffer:workers,one_worker""",
    "workers",
) + _cases(
    "models.py",
    """position_angles:bf16 position_angles_behind_zeros:bf16 distances_by_product:bf16 inputs_with_a_large_offset:bf16
    targets_with_a_large_offset:bf16 beyond_the_range_of_fp16:fp16 counts_in_the_activations_dtype:bf16
    gradients_in_another_layout:fused writes_through_a_reshape:channels_last average_through_a_reshape:channels_last
    reads_memory_in_order:channels_last blocks_count_their_calls:checkpointing blocks_draw_from_python:checkpointing
    blocks_update_a_large_buffer:checkpointing takes_another_path_when_compiled:compile""",
)

SOUND = _cases(
    "data.py",
    """plain accumulating global_generators unseeded_generator generator_seeded_in_each_worker
    file_opened_in_each_worker file_read_by_position cached epoch_set_between_epochs epoch_in_shared_memory:persistent
    own_workers_and_generator:workers,no_workers weighted_sampler_and_mixup torchvision_transforms sharded_stream
    stream_sharded_in_blocks augmented_sharded_stream endless_sharded_stream endless_random_stream
    hugging_face_dataset hugging_face_stream""",
    "workers",
) + _cases(
    "models.py",
    """classifier:bf16,channels_last,fused,checkpointing classifier_with_averages:bf16,channels_last,fused,checkpointing
    transformer:bf16,fp16,fused,checkpointing own_autocast:channels_last,fused recurrent:bf16,fused
    autoencoder:bf16,channels_last unseeded_batches:bf16 spectral_norm:checkpointing hook_added_later:compile
    updates_by_hand:bf16,channels_last gan:bf16,channels_last,fused lightning:bf16,channels_last,fused,workers
    hugging_face_trainer:bf16,fused,checkpointing,workers""",
)

HARMFUL += _cases(
    "methods.py",
    """augmentation_ends_in_a_later_epoch:persistent vocabulary_grows_as_it_is_read:workers
    stream_keeps_its_position:workers stream_augments_with_its_own_generator:workers keypoints_in_pixels:bf16
    time_stamps_beside_a_backbone:bf16 blocks_track_a_range_for_quantizing:checkpointing
    blocks_drop_with_their_own_generator:checkpointing teacher_pass_before_backward:checkpointing
    classes_weighted_by_what_was_read:workers temperatures_in_kelvin:bf16 temperatures_with_a_loss_by_hand:bf16
    pruned_late_through_a_flat_view:channels_last""",
)

SOUND += _cases(
    "methods.py",
    """paired_transforms_and_a_lazy_file:workers batches_by_length:workers,persistent
    stream_with_a_shuffle_buffer:workers diffusion:bf16,channels_last,checkpointing gradient_penalty:bf16,fused
    q_learning:bf16,fused mixture_of_experts:bf16,checkpointing contrastive:bf16,channels_last
    low_rank_adapters:bf16,checkpointing noise_and_stochastic_depth:bf16,channels_last
    weights_in_one_flat_vector:channels_last pruned_late_and_written_back:channels_last
    temperatures_with_the_mean_added_in_float32:bf16 cache_whose_size_is_printed:workers""",
)

LATE = _cases("methods.py", "orthogonal_gradients_after_a_warm_up:fused")
"""The harm begins after the last step that is compared, so these pass."""
