"""Validation that the packed forward pass reproduces a backbone's reference hidden states.

`PackedBackbone` calls the decoder layers directly, with block attention. It therefore omits anything that a model
does outside its layers (Granite's embedding multiplier) or inside attention (Gemma 2's soft cap, a sliding window).
"""

from dataclasses import replace
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers import AutoModel

from gevlm.errors import InputError
from gevlm.models.backbone import fetch_backbone, load_backbone_config
from gevlm.models.config import ModelConfig
from gevlm.models.packed_backbone import PackedBackbone, PackedInputs

_MAX_RELATIVE_ERROR = 1e-3  # float32 rounding alone gives at most about 1e-4
_WEIGHT_GAIN = 4  # gives attention logits as large as a trained model's, which a soft cap would change
_PREFIX_LENGTH = 24
_BRANCH_LENGTH = 8
_MAX_SEQUENCE_LENGTH = 2048  # of one scene and one text; a longer sliding window never masks a token
_HINT = "choose a Llama, Mistral, Qwen or SmolLM model"


def validate_backbone_structure(backbone: Any, name: str) -> None:
    """Raise `InputError` if `backbone` lacks a submodule that `PackedBackbone` calls."""
    if missing := [attribute for attribute in ("layers", "norm", "rotary_emb") if not hasattr(backbone, attribute)]:
        raise InputError(f"backbone {name} is not supported: {type(backbone).__name__} has no {missing[0]}", hint=_HINT)


@torch.inference_mode()
def validate_backbone(config: ModelConfig) -> None:
    """Compare the packed and reference forward passes on a randomly initialized model. Downloads no weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        _compare_forward_passes(_create_random_backbone(config), config.backbone)


def _create_random_backbone(config: ModelConfig) -> Any:
    """Build the fewest layers that include every layer type in use."""
    directory, _ = fetch_backbone(config.backbone, config.revision, weights=False)
    layer_types = getattr(load_backbone_config(directory, config.layers), "layer_types", None) or [None]
    backbone_config = load_backbone_config(directory, 1 + max(map(layer_types.index, layer_types)))
    backbone_config.update({"vocab_size": 256, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None})
    backbone = AutoModel.from_config(backbone_config, dtype=torch.float32).eval()
    for weight in (parameter for parameter in backbone.parameters() if parameter.ndim > 1):
        weight.normal_(std=_WEIGHT_GAIN * weight.shape[-1] ** -0.5)
    return backbone


def _compare_forward_passes(backbone: Any, name: str) -> None:
    validate_backbone_structure(backbone, name)
    sliding_window = getattr(backbone.config, "sliding_window", None) or 0
    prefix_length = _PREFIX_LENGTH + (sliding_window if sliding_window < _MAX_SEQUENCE_LENGTH else 0)
    token_ids = torch.randint(backbone.config.vocab_size, (2, prefix_length + _BRANCH_LENGTH))
    token_ids[1, :prefix_length] = token_ids[0, :prefix_length]

    backbone.set_attn_implementation("eager")  # the only implementation that supports every attention variant
    expected = backbone(input_ids=token_ids).last_hidden_state[:, prefix_length:].flatten(0, 1)
    context = f"backbone {name} ({backbone.config.model_type}) is not supported"
    try:
        actual = _compute_branch_states(PackedBackbone(backbone, None), token_ids, prefix_length)
    except Exception as error:  # the layers of an unknown architecture can raise any exception
        raise InputError(f"{context}: its layers raise {type(error).__name__} ({error})", hint=_HINT) from None
    relative_error = float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
    if not relative_error <= _MAX_RELATIVE_ERROR:  # also true for NaN
        raise InputError(
            f"{context}: the packed forward pass differs from the reference by {relative_error:.1%}", hint=_HINT
        )


def _compute_branch_states(
    model: PackedBackbone, token_ids: Int[Tensor, "2 tokens"], prefix_length: int
) -> Float[Tensor, "2 branch_tokens hidden"]:
    """Pack the rows of `token_ids` as branches of their shared prefix, and return the branches' hidden states.

    The result stacks the training path, which has no KV cache, and the inference path, which caches the prefix.
    """
    length = token_ids.shape[1]
    packed_ids = torch.cat([token_ids[0], token_ids[1, prefix_length:]])
    positions = torch.cat([torch.arange(length), torch.arange(prefix_length, length)])
    attention_mask = torch.ones(len(packed_ids), len(packed_ids), dtype=torch.bool).tril()
    attention_mask[length:, prefix_length:length] = False
    inputs = PackedInputs(embeddings=model.embed_tokens(packed_ids), positions=positions, attention_mask=attention_mask)
    _, prefix = model.prefill_cache(inputs.truncate(prefix_length))
    output_indices = torch.arange(prefix_length, len(packed_ids))
    uncached_states = model.compute_hidden_states(replace(inputs, output_indices=output_indices))
    cached_states = model.compute_hidden_states(*model.concatenate_cached_prefixes([(prefix, inputs)]))
    return torch.stack([uncached_states, cached_states])
