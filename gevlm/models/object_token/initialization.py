"""The readout's initial weights with `--curriculum`. The architecture is the paper's.

With PyTorch's default weights, VCPE's attention averages over all objects, so every object gets nearly the same
position encoding, and the attributes change an object token by only a few percent.
"""

import re

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gevlm.models.object_token.inputs import count_object_features
from gevlm.models.object_token.model import ObjectTokenModel
from gevlm.models.tokenizer import TextTokenizer
from gevlm.models.vcpe import VCPE

_PROPER_NOUN_PATTERN = re.compile(r" ?[A-Z][a-z]{3,}")
_ID_OUTPUT_SCALE = 0.5  # of an id's output row, relative to that of its proper noun
_FREQUENCY_SCALES = (0.5, 0.5, 0.2)  # per axis; low frequencies make the encoding smooth across the room
_GELU_OFFSET = 2.0  # GELU is nearly linear within 1 of this input
_SELF_ATTENTION_GAIN = 6.0
_ATTRIBUTE_WEIGHT_STD = 0.25
_POSITION_WEIGHT_STD = 0.07


@torch.no_grad()
def initialize_readout(model: ObjectTokenModel, tokenizer: TextTokenizer) -> None:
    """Overwrite the readout's weights in place."""
    readout, projection_weight = model.readout, model.readout.object_projection.get_parameter("0.weight")
    _initialize_id_rows(model, tokenizer)
    if model.config.feature_kind is None:
        projection_weight[:, : count_object_features(model.config)].normal_(std=_ATTRIBUTE_WEIGHT_STD)
    if readout.vcpe is not None:
        _initialize_vcpe_as_identity(readout.vcpe)
        projection_weight[:, -readout.vcpe.projection.out_features :].normal_(std=_POSITION_WEIGHT_STD)


def _initialize_id_rows(model: ObjectTokenModel, tokenizer: TextTokenizer) -> None:
    """Start the ids from proper nouns, which a pretrained backbone can already copy from its context.

    If the vocabulary has fewer proper nouns than the model has ids, the rows keep their weights.
    """
    texts = [tokenizer.decode([token_id]) for token_id in range(model.vocabulary_size)]
    vocabulary = set(texts)
    candidate_ids = [
        token_id
        for token_id, text in enumerate(texts)
        if _PROPER_NOUN_PATTERN.fullmatch(text)
        and text.lower() not in vocabulary
        and tokenizer.encode_cased(text) == [token_id]
    ]
    if len(candidate_ids) < model.config.object_tokens:
        return
    token_ids = torch.tensor(candidate_ids, device=model.device)
    token_ids = token_ids[
        _select_dissimilar_rows(model.token_embeddings[token_ids].float(), model.config.object_tokens)
    ]
    model.readout.id_embeddings.copy_(model.token_embeddings[token_ids])
    output_rows, id_lm_head = model.lm_head_weight[token_ids].float(), model.readout.id_lm_head
    id_lm_head.copy_(id_lm_head.mean(0) + _ID_OUTPUT_SCALE * (output_rows - output_rows.mean(0)))


def _select_dissimilar_rows(rows: Float[Tensor, "rows hidden"], count: int) -> Int[Tensor, " count"]:
    """Select `count` rows by farthest-point sampling under cosine similarity."""
    directions = nn.functional.normalize(rows - rows.mean(0), dim=-1)
    max_similarities, indices = torch.full_like(rows[:, 0], -1), []
    for _ in range(count):
        indices.append(max_similarities.argmin())
        max_similarities = max_similarities.maximum(directions @ directions[indices[-1]])
    return torch.stack(indices)


def _initialize_vcpe_as_identity(vcpe: VCPE) -> None:
    """Make each object attend to itself, so that its encoding is about its own Fourier features.

    Each head gets the sine and cosine of the same frequencies, so an attention logit decreases with the distance.
    """
    attention = vcpe.self_attention
    identity = torch.eye(attention.embed_dim, device=vcpe.frequencies.device)
    vcpe.frequencies.mul_(identity.new_tensor(_FREQUENCY_SCALES)[:, None])
    vcpe.projection.weight.copy_(torch.stack(identity.chunk(2), 1).flatten(0, 1))
    vcpe.projection.bias.fill_(_GELU_OFFSET)
    attention.in_proj_weight.copy_(torch.cat([_SELF_ATTENTION_GAIN * identity] * 2 + [identity]))
    attention.in_proj_bias.copy_(-_GELU_OFFSET * attention.in_proj_weight.sum(1))
    attention.out_proj.weight.copy_(identity)
