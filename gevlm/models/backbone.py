"""Downloading and loading the pretrained language model."""

from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars
from jaxtyping import Float
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.utils import logging

from gevlm.errors import InputError
from gevlm.io.filesystem import Directory
from gevlm.models.builtin_assembly import fetch_model_location
from gevlm.models.model_files import BACKBONE_CONFIG_FILE, MODEL_FILES
from gevlm.models.tokenizer import TOKENIZER_FILE, TextTokenizer

# Otherwise, on a GPU, transformers downloads and runs kernels from the Hub.
NO_HUB_KERNELS: dict[str, Any] = {"use_kernels": False}
_PER_LAYER_FIELDS = ("layer_types", "mlp_layer_types")  # transformers requires one entry per layer
_METADATA_PATTERNS = (BACKBONE_CONFIG_FILE, "tokenizer*", "special_tokens_map.json")
# In order of preference. Vicuna has only .bin files, which transformers loads with `weights_only=True`.
_WEIGHT_PATTERNS = ("model*.safetensors*", "pytorch_model*.bin*")


def fetch_backbone(
    name: str, revision: str | None = None, weights: bool = True, role: str = "backbone"
) -> tuple[Path, str | None]:
    """Return the local directory of a backbone, and its commit hash if `name` is a Hub repository.

    Args:
        name: A Hub repository, a local directory, the URL of a trained model, or `builtin`.
        revision: The Hub revision to download.
        weights: False to fetch only the config and the tokenizer.
        role: What error messages call the model.
    """
    if "://" in name:
        directory = Directory.from_location(name).ensure_local_copy(MODEL_FILES)
    else:
        directory = Path(fetch_model_location(name))
    if not directory.is_dir():
        for pattern in _WEIGHT_PATTERNS if weights else [BACKBONE_CONFIG_FILE]:
            directory = _download_snapshot(name, revision, [*_METADATA_PATTERNS, pattern], role)
            if any(directory.glob(pattern)):
                break
        revision = directory.name
    required_files = [[BACKBONE_CONFIG_FILE], [TOKENIZER_FILE, "tokenizer.model"]]
    if weights:
        required_files.append(["*.safetensors", "*.bin"])
    for alternatives in required_files:
        if not any(any(directory.glob(pattern)) for pattern in alternatives):
            raise InputError(f"{role} {name}: {alternatives[0]} is missing")
    return directory, revision


def _download_snapshot(repository: str, revision: str | None, patterns: list[str], role: str) -> Path:
    try:
        with disable_progress_bars():
            return Path(snapshot_download(repository, revision=revision, allow_patterns=patterns))
    except (OSError, ValueError) as error:
        raise InputError(
            f"{role} {repository}: not a directory, and the Hub download failed ({type(error).__name__})"
        ) from None


def load_tokenizer(directory: Path) -> TextTokenizer:
    """Load a backbone's tokenizer, converting a SentencePiece model if there is no tokenizer.json."""
    if (directory / TOKENIZER_FILE).is_file():
        return TextTokenizer.from_directory(directory)
    return TextTokenizer(AutoTokenizer.from_pretrained(directory).backend_tokenizer.to_str())


def load_backbone_config(directory: Path, layers: int | None = None) -> Any:
    """Load the transformers config, truncated to the first `layers` layers unless `layers` is None."""
    fields, _ = PreTrainedConfig.get_config_dict(directory)
    if fields.get("model_type") not in CONFIG_MAPPING or "num_hidden_layers" not in fields:
        raise InputError(f"backbone {directory}: model_type {fields.get('model_type')!r} is not a Llama-like decoder")
    # A format version 1 export may list more layer types than it has layers, which transformers rejects.
    truncated_lists = _truncate_layer_lists(fields, fields["num_hidden_layers"])
    if fields | truncated_lists == fields:
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    else:
        config = CONFIG_MAPPING[fields["model_type"]].from_dict(fields | truncated_lists)
    layer_count = min(layers or config.num_hidden_layers, config.num_hidden_layers)
    config.update({"num_hidden_layers": layer_count} | _truncate_layer_lists(vars(config), layer_count))
    return config


def _truncate_layer_lists(fields: dict[str, Any], layer_count: int) -> dict[str, list[Any]]:
    return {name: fields[name][:layer_count] for name in _PER_LAYER_FIELDS if fields.get(name)}


def load_backbone(directory: Path, dtype: torch.dtype | str, layers: int | None = None, device: Any = None) -> Any:
    """Load the first `layers` decoder layers (by default all), without the LM head."""
    return _load_pretrained(AutoModel, directory, dtype, layers, device)


def load_backbone_with_head(
    directory: Path, dtype: torch.dtype, layers: int | None = None, device: Any = None
) -> tuple[Any, Float[Tensor, "vocabulary hidden"] | None]:
    """Load the decoder and the LM head's weight, which is None if it is tied to the input embeddings."""
    causal_lm = _load_pretrained(AutoModelForCausalLM, directory, dtype, layers, device)
    head_weight = causal_lm.get_output_embeddings().weight
    is_tied = head_weight is causal_lm.get_input_embeddings().weight
    return causal_lm.base_model, None if is_tied else head_weight.detach()


def _load_pretrained(
    auto_class: Any, directory: Path, dtype: torch.dtype | str, layers: int | None, device: Any
) -> Any:
    logging.set_verbosity_error()  # suppresses the warning about the weights of truncated layers
    logging.disable_progress_bar()
    config = load_backbone_config(directory, layers)
    model, loading_info = auto_class.from_pretrained(
        directory, config=config, dtype=dtype, device_map=device, output_loading_info=True, **NO_HUB_KERNELS
    )
    if missing_keys := loading_info["missing_keys"]:  # transformers would initialize them randomly
        raise InputError(f"{directory}: tensor {min(missing_keys)} is missing from the weights")
    return model
