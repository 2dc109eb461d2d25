"""A Hugging Face architecture, as `hf:NAME`. Only its config is fetched; the weights are random."""

import difflib
from typing import Any

import torch
import transformers

from profiler_kit import ProfkitError, Workload

_LABEL_PER_TOKEN = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_LABEL_PER_SAMPLE = ("ForSequenceClassification", "ForImageClassification", "ForAudioClassification")


def build(
    batch_size: int, name: str, input_shape: tuple[int, ...] | None = None, seq_len: int = 128, **fields: Any
) -> Workload:
    """`fields` replace those of the model's config, such as `num_hidden_layers`."""
    config = _config(name, fields)
    architecture = (config.architectures or [""])[0]
    if hasattr(transformers, architecture):
        model = getattr(transformers, architecture)(config)
    else:
        model = transformers.AutoModel.from_config(config)

    batch = {model.main_input_name: _inputs(model, batch_size, input_shape, seq_len)}
    tokens = batch["input_ids"].numel() if "input_ids" in batch else None
    if config.is_encoder_decoder and hasattr(config, "vocab_size"):
        batch["decoder_input_ids"] = torch.randint(config.vocab_size, (batch_size, seq_len))
    labels = {}
    if architecture.endswith(_LABEL_PER_TOKEN):
        labels["labels"] = batch.get("decoder_input_ids", batch[model.main_input_name]).clone()
    elif architecture.endswith(_LABEL_PER_SAMPLE) and config.num_labels > 1:
        labels["labels"] = torch.randint(config.num_labels, (batch_size,))
    return Workload(
        model=model.float(),
        batch=batch | labels,
        predict=lambda model, batch: model(**{key: batch[key] for key in batch if key != "labels"}),
        optimizer=lambda parameters: torch.optim.AdamW(parameters, lr=5e-5),
        tokens_per_step=tokens,
    )


def _config(name: str, fields: dict[str, Any]) -> Any:
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, trust_remote_code=False, **fields
        )
    except (OSError, ValueError) as error:
        raise ProfkitError(
            f"Cannot load the config of hf:{name}: {str(error).splitlines()[0]}",
            "Give a name on the Hugging Face Hub, or a folder that holds a config.json.",
        ) from None
    if unknown := [field for field in fields if field in unused]:
        close = difflib.get_close_matches(unknown[0], config.to_dict(), n=1)
        hint = f"Did you mean {close[0]}?" if close else "See its config.json."
        raise ProfkitError(f"The config of hf:{name} has no field {unknown[0]!r}.", hint)
    config.use_cache = False  # The key-value cache serves generation, not a single step.
    return config


def _inputs(model: Any, batch_size: int, shape: tuple[int, ...] | None, seq_len: int) -> torch.Tensor:
    config, kind = model.config, model.main_input_name
    if kind == "input_ids":
        return torch.randint(config.get_text_config().vocab_size, (batch_size, *(shape or (seq_len,))))
    if shape is None and kind == "pixel_values":
        size = getattr(config, "image_size", 224)
        shape = (getattr(config, "num_channels", 3), *((size, size) if isinstance(size, int) else size))
    if shape is None:
        raise ProfkitError(f"The shape of this model's {kind} is not known.", "Give it with --input-shape.")
    return torch.randn(batch_size, *shape)
