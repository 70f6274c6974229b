"""The pointer model: a causal language model over a scene prefix and packed queries, and a readout that scores objects.

The backbone's input is one packed sequence. Each part is optional except BOS:

    part                  position ids   attends to
    BOS                   0              itself
    one token per object  1              BOS and all objects
    grounding queries     2, 3, ...      BOS, all objects, and earlier tokens of the same query
    generation sequences  2, 3, ...      BOS and earlier tokens of the same sequence

The code describes one pack, and `map_packs` applies it to stacked packs. `forward` must therefore have static shapes:
no boolean indexing, and no control flow that depends on a tensor's values.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from transformers import DynamicCache

from gevlm.models.base import GroundingModel
from gevlm.models.generation import GenerationConfig
from gevlm.models.layers import build_mlp, compute_segment_ids
from gevlm.models.object_attributes import ATTRIBUTE_COUNT
from gevlm.models.packed_backbone import PackedInputs, PrefixKvCache
from gevlm.models.pointer.answering.head import AnsweringHead
from gevlm.models.pointer.answering.loss import QuestionLoss
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.heads import TextGenerationHead
from gevlm.models.pointer.inputs import (
    EVIDENCE_PLACEHOLDER,
    PAD_INDEX,
    PAD_TOKEN,
    GenerationInputs,
    LabelInputs,
    PointerInputs,
    QueryInputs,
    SceneInputs,
)
from gevlm.models.pointer.relation_scorer import RelationScorer
from gevlm.models.pointer.scene_features import EncodedLabels, SceneFeatures, compute_label_weights
from gevlm.models.pointer.slot_encoder import QuerySlots, SlotEncoder
from gevlm.models.pointer.vectorization import map_packs
from gevlm.models.prefix_sharing import merge_shared_prefixes

_BOS_SEGMENT_ID, _OBJECT_SEGMENT_ID = -2, -1  # text segments are numbered from 0
_EMBEDDING_RMS = 0.1  # the typical magnitude of a token embedding's elements


@dataclass(frozen=True, kw_only=True)
class PointerModelOutput:
    """For stacked inputs, every tensor has a leading axis of packs."""

    grounding: GroundingOutput
    # Teacher-forced, for each answer token and EOS; 0 for padding. None if there are no generation inputs.
    answer_log_probs: Float[Tensor, " answer_tokens"] | None
    question_loss: QuestionLoss | None = None  # of `PointerInputs.question_batch`, if there is one


@dataclass(frozen=True, kw_only=True)
class ObjectTokens:
    """The backbone's input for each object."""

    label_embeddings: Float[Tensor, "objects backbone_hidden"]  # frozen
    learned_embeddings: Float[Tensor, "objects backbone_hidden"]  # from attributes and point features
    label_counts: Int[Tensor, " objects"]  # the number of objects that have this object's top label
    mask: Bool[Tensor, " objects"] | None = None  # False for padding


@dataclass(frozen=True, kw_only=True)
class EncodedScene:
    """The query-independent part of a forward pass."""

    object_tokens: ObjectTokens
    kv_cache: PrefixKvCache
    features: SceneFeatures
    mean_object_state: Float[Tensor, " backbone_hidden"]


class PointerReadout(nn.Module):
    """The modules that are trained from scratch. Their attribute names are the tensor names of a saved model."""

    mean_token_embedding: Float[Tensor, " backbone_hidden"]

    def __init__(self, config: PointerConfig, token_embeddings: Float[Tensor, "vocabulary backbone_hidden"]) -> None:
        super().__init__()
        hidden_size = token_embeddings.shape[1]
        self.register_buffer("mean_token_embedding", token_embeddings.mean(0, dtype=torch.float32))
        self.attribute_projection = build_mlp(ATTRIBUTE_COUNT, config.object_hidden_size, hidden_size)
        self.slot_encoder = SlotEncoder(config, hidden_size)
        self.relation_scorer = RelationScorer(config, hidden_size)
        self.generation_head = TextGenerationHead(hidden_size, has_all_layers=config.layers is None)
        self.feature_projection = (
            build_mlp(config.feature_dim, 2 * config.object_hidden_size, hidden_size) if config.feature_kind else None
        )
        vocabulary = config.answer_vocabulary
        self.answering_head = AnsweringHead(vocabulary, hidden_size, config.dropout) if vocabulary else None


class PointerModel(GroundingModel):
    config: PointerConfig
    readout: PointerReadout

    def __init__(self, config: PointerConfig, backbone: Any, untied_head: Tensor | None = None) -> None:
        super().__init__(backbone, untied_head, config.count_frozen_layers(len(backbone.layers)))
        self.config = config
        self.readout = PointerReadout(config, self.token_embeddings.detach())

    def forward(self, inputs: PointerInputs[Tensor]) -> PointerModelOutput:
        """Compute `score_queries([(encode_scene(inputs.scene), inputs.queries)])`, fused into one backbone pass.

        The same pass computes the log-probabilities of the answers in `inputs.generation`.
        """

        def pack_inputs(pack: PointerInputs[Tensor]) -> PackedInputs:
            objects = self._embed_objects(pack.scene)
            return self.pack_inputs(objects=objects, queries=pack.queries, generation=pack.generation)

        packed_inputs, object_count = map_packs(pack_inputs, inputs), inputs.scene.centers.shape[-2]
        if inputs.is_stacked or not packed_inputs.embeddings.is_cpu:
            hidden_states = self.compute_hidden_states(packed_inputs)
        else:
            merged_inputs, merged_indices = merge_shared_prefixes(
                packed_inputs, 1 + object_count, inputs.queries.tokens, inputs.queries.lengths
            )
            hidden_states = self.compute_hidden_states(merged_inputs).index_select(0, merged_indices)
        object_states, query_states, generation_states = hidden_states[..., 1:, :].tensor_split(  # without BOS
            [object_count, object_count + inputs.queries.tokens.shape[-1]], -2
        )
        text_states = self.readout.slot_encoder.encode_tokens(query_states, inputs.queries.lengths)
        return map_packs(self._run_readout, inputs, object_states, text_states, generation_states)

    def encode_scene(self, scene_inputs: SceneInputs[Tensor]) -> EncodedScene:
        """Compute the KV cache and pairwise features of `scene_inputs`, for reuse by `score_queries`."""
        object_tokens = self._embed_objects(scene_inputs)
        hidden_states, kv_cache = self.prefill_cache(self.pack_inputs(objects=object_tokens))
        features = self.compute_scene_features(scene_inputs, hidden_states[1:])
        return EncodedScene(
            object_tokens=object_tokens,
            kv_cache=kv_cache,
            features=features,
            mean_object_state=hidden_states[1:].mean(0),
        )

    def score_queries(self, batch: Sequence[tuple[EncodedScene, QueryInputs[Tensor]]]) -> list[GroundingOutput]:
        """Ground the queries of each scene in `batch`. All scenes share one backbone pass."""
        return [
            self.readout.relation_scorer(scene.features, slots, queries)
            for (scene, queries), slots in zip(batch, self.encode_queries(batch), strict=True)
        ]

    def encode_queries(self, batch: Sequence[tuple[EncodedScene, QueryInputs[Tensor]]]) -> list[QuerySlots]:
        """Run the backbone on the queries after their scenes' cached prefixes, and return the slots per scene."""
        packed_inputs, cache = self.concatenate_cached_prefixes(
            [
                (scene.kv_cache, self.pack_inputs(objects=scene.object_tokens, queries=queries))
                for scene, queries in batch
            ]
        )
        tokens = torch.cat([queries.tokens for _, queries in batch])
        lengths = torch.cat([queries.lengths for _, queries in batch])
        text_states = self.readout.slot_encoder.encode_tokens(self.compute_hidden_states(packed_inputs, cache), lengths)
        slots = self._pool_slots(text_states, tokens, lengths)
        offsets = accumulate((len(queries.lengths) for _, queries in batch), initial=0)
        return [slots.select_queries(slice(start, end)) for start, end in pairwise(offsets)]

    def score_labels(self, slots: QuerySlots, labels: LabelInputs[Tensor]) -> Float[Tensor, "queries slots labels"]:
        """Return each slot's logit for each of `labels`, which need not occur in the encoded scene."""
        return self.readout.relation_scorer.match_labels(slots, self._encode_labels(labels)).logits

    def generate_tokens(
        self, inputs: GenerationInputs[Tensor], on_step: Callable[[], None] = lambda: None
    ) -> list[list[int]]:
        """Decode an answer to each prompt greedily, calling `on_step` once per decoding step."""

        def compute_logits(hidden_states: Tensor, prompt_indices: Tensor, previous_tokens: Tensor) -> Tensor:
            on_step()
            return self.readout.generation_head(
                inputs, hidden_states, prompt_indices, previous_tokens, self.lm_head_weight
            )

        last_token_indices = inputs.lengths.cumsum(0)  # BOS is at index 0
        return self.run_beam_search(
            self.pack_inputs(generation=inputs), DynamicCache(), last_token_indices, compute_logits, GenerationConfig()
        )

    def embed_tokens(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape backbone_hidden"]:
        return super().embed_tokens(tokens).float()

    def compute_hidden_states(
        self, inputs: PackedInputs, cache: DynamicCache | None = None
    ) -> Float[Tensor, "*packs tokens backbone_hidden"]:
        """Run the backbone in its dtype, and return float32 states.

        The readout stays in float32: its shapes vary with the scene, and oneDNN compiles a kernel per bf16 shape.
        """
        with self.autocast():
            return super().compute_hidden_states(inputs, cache).float()

    def pack_inputs(
        self,
        *,
        objects: ObjectTokens | None = None,
        queries: QueryInputs[Tensor] | None = None,
        generation: GenerationInputs[Tensor] | None = None,
    ) -> PackedInputs:
        """Build the packed sequence that the module docstring describes, from the parts that are not None."""
        # A pretrained model uses its first token as an attention sink, so that token must not be an object.
        bos_embedding = self.embed_tokens(torch.full((1,), self.bos_token_id, device=self.device))
        frozen_parts, learned_parts = [bos_embedding], [torch.zeros_like(bos_embedding)]
        if objects is not None:
            frozen_parts.append(objects.label_embeddings)
            learned_parts.append(objects.learned_embeddings)
        if queries is not None:
            frozen_parts.append(self.embed_tokens(queries.tokens))
            learned_parts.append(torch.zeros_like(frozen_parts[-1]))
        if generation is not None:
            is_evidence = (generation.tokens == EVIDENCE_PLACEHOLDER)[:, None]
            evidence_indices = (is_evidence[:, 0].cumsum(0) - 1).clamp(min=0)
            label_embeddings = self.compute_mean_embedding(generation.label_tokens).flatten(0, 1)[evidence_indices]
            evidence_embeddings = self.readout.generation_head.embed_evidence(generation)[evidence_indices]
            frozen_parts.append(label_embeddings.where(is_evidence, self.embed_tokens(generation.tokens)))
            learned_parts.append(evidence_embeddings * is_evidence)
        embeddings, learned_embeddings = (
            torch.cat(parts).to(self.token_embeddings.dtype) for parts in (frozen_parts, learned_parts)
        )

        object_count = 0 if objects is None else len(objects.label_counts)
        text_length = len(embeddings) - 1 - object_count
        positions, attention_mask = self._compute_layout(object_count, queries, generation)
        if objects is not None and objects.mask is not None:
            attention_mask &= nn.functional.pad(objects.mask, (1, text_length), value=True)
        # With frozen layers, the learned part is added above them, so that they need no backward pass.
        has_frozen_layers = self.frozen_layer_count > 0
        return PackedInputs(
            embeddings=embeddings if has_frozen_layers else embeddings + learned_embeddings,
            positions=positions,
            attention_mask=attention_mask,
            # Divided by `_EMBEDDING_RMS`, because `_run_frozen_layers` multiplies it by each hidden state's RMS.
            learned_embeddings=learned_embeddings / _EMBEDDING_RMS if has_frozen_layers else None,
            label_counts=None if objects is None else nn.functional.pad(objects.label_counts, (1, text_length)),
        )

    def _compute_layout(
        self, object_count: int, queries: QueryInputs[Tensor] | None, generation: GenerationInputs[Tensor] | None
    ) -> tuple[Int[Tensor, " tokens"], Bool[Tensor, "tokens tokens"]]:
        """Return the position ids and the attention mask of the packed sequence."""
        prefix_positions = torch.arange(1 + object_count, device=self.device).clamp(max=1)
        position_parts = [prefix_positions]
        segment_parts = [torch.where(prefix_positions == 0, _BOS_SEGMENT_ID, _OBJECT_SEGMENT_ID)]
        first_segment_id = 0
        for texts in (queries, generation):
            if texts is not None:
                text_segment_ids = compute_segment_ids(texts.lengths, len(texts.tokens))
                segment_starts = nn.functional.pad(texts.lengths.cumsum(0), (1, 0))[text_segment_ids]
                position_parts.append(torch.arange(len(texts.tokens), device=self.device) - segment_starts + 2)
                segment_parts.append(first_segment_id + text_segment_ids)
                first_segment_id += len(texts.lengths) + 1  # padding tokens are a separate segment
        positions, segment_ids = torch.cat(position_parts), torch.cat(segment_parts)

        attends_to_objects = segment_ids[:, None] < (0 if queries is None else len(queries.lengths))
        attention_mask = (segment_ids == _BOS_SEGMENT_ID) | (segment_ids[:, None] == segment_ids)
        attention_mask |= attends_to_objects & (segment_ids == _OBJECT_SEGMENT_ID)
        return positions, attention_mask & (positions[:, None] >= positions)

    def _run_readout(
        self,
        inputs: PointerInputs[Tensor],
        object_states: Float[Tensor, "objects backbone_hidden"],
        text_states: Float[Tensor, "query_tokens text_hidden"],
        generation_states: Float[Tensor, "generation_tokens backbone_hidden"],
    ) -> PointerModelOutput:
        scene, queries, generation = inputs.scene, inputs.queries, inputs.generation
        slots = self._pool_slots(text_states, queries.tokens, queries.lengths)
        features, question_loss = self.compute_scene_features(scene, object_states), None
        grounding = self.readout.relation_scorer(features, slots, queries)
        answer_log_probs = None if generation is None else self._compute_answer_log_probs(generation, generation_states)
        if (head := self.readout.answering_head) and inputs.question_batch:
            question_loss = head(scene, features.invariant.pair_geometry, inputs.question_batch, self.embed_phrases)
        return PointerModelOutput(grounding=grounding, answer_log_probs=answer_log_probs, question_loss=question_loss)

    def _embed_objects(self, scene: SceneInputs[Tensor]) -> ObjectTokens:
        learned_embeddings = self.readout.attribute_projection(scene.attributes)
        if self.readout.feature_projection is not None:
            # Missing features are zeros, whose projection the model learns to read as "unknown".
            feature_dim, point_features = self.config.feature_dim, scene.point_features
            if point_features is None:
                point_features = scene.attributes.new_zeros(len(scene.attributes), feature_dim)
            point_features = nn.functional.normalize(point_features.nan_to_num(), dim=-1) * feature_dim**0.5
            learned_embeddings = learned_embeddings + self.readout.feature_projection(point_features)
        label_weights = compute_label_weights(scene)
        canonical_name_tokens = scene.labels.name_tokens[scene.labels.name_indices[:, 0]]
        top_labels = label_weights.argmax(1)
        if scene.object_mask is not None:
            top_labels = top_labels.where(scene.object_mask, PAD_INDEX)
        return ObjectTokens(
            label_embeddings=label_weights @ self.compute_mean_embedding(canonical_name_tokens),
            learned_embeddings=_EMBEDDING_RMS * learned_embeddings,
            label_counts=(top_labels[:, None] == top_labels).sum(1),
            mask=scene.object_mask,
        )

    def compute_scene_features(
        self, scene: SceneInputs[Tensor], object_states: Float[Tensor, "objects backbone_hidden"]
    ) -> SceneFeatures:
        labels = self._encode_labels(scene.labels)
        return self.readout.relation_scorer.compute_scene_features(scene, labels, object_states)

    def _encode_labels(self, labels: LabelInputs[Tensor]) -> EncodedLabels:
        return self.readout.relation_scorer.encode_labels(labels, self.embed_phrases(labels.name_tokens))

    def embed_phrases(self, tokens: Int[Tensor, "phrases tokens"]) -> Float[Tensor, "phrases backbone_hidden"]:
        """Return the direction of the sum of each phrase's centered input embeddings."""
        return nn.functional.normalize((self._embed_centered(tokens) * (tokens != PAD_TOKEN)[..., None]).sum(1), dim=-1)

    def _pool_slots(
        self,
        text_states: Float[Tensor, "tokens text_hidden"],
        tokens: Int[Tensor, " tokens"],
        lengths: Int[Tensor, " queries"],
    ) -> QuerySlots:
        return self.readout.slot_encoder(text_states, self._embed_centered(tokens), lengths)

    def _embed_centered(self, tokens: Int[Tensor, "*shape"]) -> Float[Tensor, "*shape backbone_hidden"]:
        """Return unit embeddings without the vocabulary's mean, which would dominate their cosine similarities."""
        return nn.functional.normalize(self.embed_tokens(tokens) - self.readout.mean_token_embedding, dim=-1)

    def _compute_answer_log_probs(
        self, inputs: GenerationInputs[Tensor], hidden_states: Float[Tensor, "tokens backbone_hidden"]
    ) -> Float[Tensor, " answer_tokens"]:
        token_indices = inputs.output_indices.clamp(min=0)
        prompt_indices = compute_segment_ids(inputs.lengths, len(inputs.tokens))[token_indices]
        prompt_indices = prompt_indices.clamp(max=len(inputs.lengths) - 1)  # for a pack that has only padding
        is_last_token = token_indices + 1 == inputs.lengths.cumsum(0)[prompt_indices]
        next_tokens = inputs.tokens.roll(-1)[token_indices].masked_fill(is_last_token, self.eos_token_id)
        logits = self.readout.generation_head(
            inputs, hidden_states[token_indices], prompt_indices, inputs.tokens[token_indices], self.lm_head_weight
        )
        next_tokens = next_tokens.masked_fill(inputs.output_indices == PAD_INDEX, PAD_TOKEN)
        return -nn.functional.cross_entropy(logits, next_tokens, ignore_index=PAD_TOKEN, reduction="none")
