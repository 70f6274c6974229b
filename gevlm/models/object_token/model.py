"""The GeVLM paper's model. The prompt has an id token and an object token per proposal, and answers contain ids."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from gevlm.models.base import GroundingModel
from gevlm.models.generation import GenerationConfig
from gevlm.models.layers import build_mlp
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.inputs import (
    BOS_PLACEHOLDER,
    ID_TOKEN_OFFSET,
    OBJECT_PLACEHOLDER,
    QUERY_BLOCK_SIZE,
    ObjectTokenInputs,
    count_object_features,
)
from gevlm.models.packed_backbone import PackedInputs, PrefixKvCache
from gevlm.models.vcpe import VCPE

VCPE_FREQUENCY_COUNT = 128
VCPE_HIDDEN_SIZE = 256
VCPE_HEADS = 4
VCPE_DROPOUT = 0.3
GENERATION_CONFIG = GenerationConfig(max_new_tokens=64, beam_count=5, repetition_penalty=3.0)
_INIT_TOKENS_PER_ID = 8

type CachedBatch = Sequence[tuple[PrefixKvCache, ObjectTokenInputs[Tensor]]]  # single-view inputs with their prefixes


class ObjectTokenReadout(nn.Module):
    """The parameters that are trained from scratch. The id tokens are the only trainable rows of the vocabulary."""

    def __init__(
        self,
        config: ObjectTokenConfig,
        token_embeddings: Float[Tensor, "vocabulary hidden"],
        lm_head_weight: Float[Tensor, "vocabulary hidden"],
    ) -> None:
        super().__init__()
        vocabulary_size, hidden_size = token_embeddings.shape
        # An id's input and output rows are mixtures of the same random tokens, so the backbone can copy it untrained.
        init_shape = (1 + config.object_tokens, _INIT_TOKENS_PER_ID)
        init_token_ids = torch.randint(vocabulary_size, init_shape, device=token_embeddings.device)
        mean, offsets = _mix_embeddings(token_embeddings[init_token_ids].float())
        self.id_embeddings = nn.Parameter(mean + offsets[1:])
        # The output rows share one direction and differ only slightly, so that the initial id logits have low variance.
        mean, offsets = _mix_embeddings(lm_head_weight[init_token_ids].float())
        self.id_lm_head = nn.Parameter(mean + 1.5 * offsets[0] + 0.25 * offsets[1:])
        self.vcpe = (
            VCPE(VCPE_FREQUENCY_COUNT, VCPE_HIDDEN_SIZE, VCPE_HEADS, dropout=VCPE_DROPOUT) if config.vcpe else None
        )
        feature_dim = count_object_features(config)
        self.object_projection = build_mlp(feature_dim + VCPE_HIDDEN_SIZE * config.vcpe, hidden_size, hidden_size)
        if not config.vcpe:
            self.register_load_state_dict_pre_hook(_drop_vcpe_weights)


def _drop_vcpe_weights(_: nn.Module, state_dict: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """Convert the weights of a readout with VCPE in place, so that a model without it can be fine-tuned from them."""
    if vcpe_names := [name for name in state_dict if name.startswith(f"{prefix}vcpe.")]:
        projection_name = f"{prefix}object_projection.0.weight"
        state_dict[projection_name] = state_dict[projection_name][:, :-VCPE_HIDDEN_SIZE]
        for name in vcpe_names:
            del state_dict[name]


def _mix_embeddings(
    embeddings: Float[Tensor, "ids tokens hidden"],
) -> tuple[Float[Tensor, " hidden"], Float[Tensor, "ids hidden"]]:
    """Return the overall mean, and each id's offset from it, scaled to the variance of a single embedding."""
    mean = embeddings.mean((0, 1))
    return mean, (embeddings - mean).sum(1) / embeddings.shape[1] ** 0.5


def _build_attention_mask(inputs: ObjectTokenInputs[Tensor]) -> Bool[Tensor, "queries keys"]:
    """Each token attends to itself and its ancestors. With `inputs.key_indices`, the columns are its block's keys."""
    token_count, device = len(inputs.token_ids), inputs.token_ids.device
    if inputs.key_indices is None:
        key_indices = torch.arange(token_count, device=device)
        query_indices = key_indices[:, None]
    else:  # rows beyond the last token repeat it, so that no row is fully masked
        key_indices = inputs.key_indices[:, None]
        query_indices = torch.arange(len(key_indices) * QUERY_BLOCK_SIZE, device=device).clamp(max=token_count - 1)
        query_indices = query_indices.view(-1, QUERY_BLOCK_SIZE, 1)
    return ((key_indices <= query_indices) & (query_indices < inputs.subtree_ends[key_indices])).flatten(0, -2)


class ObjectTokenModel(GroundingModel):
    config: ObjectTokenConfig
    readout: ObjectTokenReadout

    def __init__(
        self, config: ObjectTokenConfig, backbone: Any, untied_head: Float[Tensor, "vocabulary hidden"] | None = None
    ) -> None:
        super().__init__(backbone, untied_head)
        self.config = config
        self.readout = ObjectTokenReadout(config, self.token_embeddings.detach(), self.lm_head_weight.detach())

    @property
    def vocabulary_size(self) -> int:
        """The number of the backbone's tokens. In the logits, the id tokens follow them."""
        return len(self.lm_head_weight)

    def forward(self, inputs: ObjectTokenInputs[Tensor]) -> Float[Tensor, "outputs vocabulary+id_tokens"]:
        """Return the log-probabilities of the next token at each of `inputs.output_indices`."""
        with self.autocast():
            hidden_states = self.compute_hidden_states(self._build_packed_inputs(inputs))
            return self._compute_logits(hidden_states).log_softmax(-1)

    def encode_scenes(self, prefixes: ObjectTokenInputs[Tensor], prefix_lengths: list[int]) -> list[PrefixKvCache]:
        """Compute the KV cache of each preamble and object list in one pass. See `concatenate_prefixes`."""
        with self.autocast():
            _, cache = self.prefill_cache(self._build_packed_inputs(prefixes))
        stacked = torch.stack([tensor for layer in cache.layers for tensor in layer])
        # Each prefix gets its own storage, so that evicting it from the scene cache frees memory.
        copies = (tensors.clone().unbind() for tensors in stacked.split(prefix_lengths, -2))
        return [
            PrefixKvCache(token_count=length, layers=list(zip(tensors[::2], tensors[1::2], strict=True)))
            for length, tensors in zip(prefix_lengths, copies, strict=True)
        ]

    def score_first_tokens(self, batch: CachedBatch) -> Float[Tensor, "samples vocabulary+id_tokens"]:
        """Return the log-probabilities of each sample's first answer token, reusing the caches from `encode_scenes`."""
        with self.autocast():
            packed_inputs, cache, last_token_indices = self._concatenate_batch(batch)
            hidden_states = self.compute_hidden_states(replace(packed_inputs, output_indices=last_token_indices), cache)
            return self._compute_logits(hidden_states).log_softmax(-1)

    def generate_tokens(
        self, batch: CachedBatch, generation_config: GenerationConfig = GENERATION_CONFIG
    ) -> list[list[int]]:
        """Generate each sample's answer. Id tokens in the result are offset by `ID_TOKEN_OFFSET`."""
        with self.autocast():
            packed_inputs, cache, last_token_indices = self._concatenate_batch(batch)
            answers = self.run_beam_search(
                packed_inputs,
                cache,
                last_token_indices,
                lambda hidden_states, *_: self._compute_logits(hidden_states),
                generation_config,
            )
        size = self.vocabulary_size
        return [[token if token < size else token - size + ID_TOKEN_OFFSET for token in answer] for answer in answers]

    @override
    def embed_tokens(self, token_ids: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape hidden"]:
        """Also embed id tokens, offset by `ID_TOKEN_OFFSET` in inputs or by `vocabulary_size` in beam search."""
        is_offset = token_ids >= ID_TOKEN_OFFSET
        object_indices = torch.where(is_offset, token_ids - ID_TOKEN_OFFSET, token_ids - self.vocabulary_size)
        is_id = object_indices >= 0
        vocabulary_ids = token_ids.masked_fill(token_ids == BOS_PLACEHOLDER, self.bos_token_id).masked_fill(is_id, 0)
        text_embeddings = super().embed_tokens(vocabulary_ids)
        id_embeddings = nn.functional.embedding(object_indices.clamp(min=0), self.readout.id_embeddings)
        return torch.where(is_id[..., None], id_embeddings, text_embeddings)

    def embed_objects(self, inputs: ObjectTokenInputs[Tensor]) -> Float[Tensor, "views objects hidden"]:
        """Project each object's features and its VCPE encoding to an object token."""
        has_point_features, features = self.config.feature_kind is not None, inputs.object_features
        if has_point_features:
            features = nn.functional.normalize(features, dim=-1)
        scene_indices = inputs.view_scene_indices
        parts = [features[scene_indices]]
        if self.readout.vcpe is not None:
            object_mask = None if inputs.object_mask is None else inputs.object_mask[scene_indices]
            parts.append(self.readout.vcpe.encode(inputs.view_centers, object_mask))
        projected = self.readout.object_projection(torch.cat(parts, -1))
        if has_point_features:
            return projected
        label_embeddings = self.compute_mean_embedding(inputs.label_token_ids)[scene_indices]
        return 0.1 * projected + label_embeddings  # initially close to the label

    def _build_packed_inputs(self, inputs: ObjectTokenInputs[Tensor], is_prefix_cached: bool = False) -> PackedInputs:
        """If `is_prefix_cached`, the object tokens are never read, so they are not embedded."""
        embeddings = self.embed_tokens(inputs.token_ids)
        if not is_prefix_cached:
            view_objects = self.embed_objects(inputs).flatten(0, 1).float()
            object_embeddings = nn.functional.embedding(inputs.object_token_indices, view_objects)
            embeddings = torch.where((inputs.token_ids == OBJECT_PLACEHOLDER)[:, None], object_embeddings, embeddings)
        return PackedInputs(
            embeddings=embeddings,
            positions=inputs.positions,
            attention_mask=_build_attention_mask(inputs),
            output_indices=inputs.output_indices,
            key_indices=inputs.key_indices,
        )

    def _concatenate_batch(self, batch: CachedBatch) -> tuple[PackedInputs, DynamicCache, Int[Tensor, " samples"]]:
        """Return the uncached tokens of `batch`, the combined cache, and the index of each prompt's last token."""
        last_token_indices, offset = [], 0
        for prefix, inputs in batch:
            last_token_indices.append(offset + inputs.output_indices - prefix.token_count)
            offset += len(inputs.token_ids) - prefix.token_count
        packed_inputs, cache = self.concatenate_cached_prefixes(
            [(prefix, self._build_packed_inputs(inputs, is_prefix_cached=True)) for prefix, inputs in batch]
        )
        return packed_inputs, cache, torch.cat(last_token_indices)

    def _compute_logits(
        self, hidden_states: Float[Tensor, "outputs hidden"]
    ) -> Float[Tensor, "outputs vocabulary+id_tokens"]:
        weights = (self.lm_head_weight, self.readout.id_lm_head)
        return torch.cat([nn.functional.linear(hidden_states, weight) for weight in weights], -1).float()
