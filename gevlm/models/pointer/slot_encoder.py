"""Attention pooling of each query's tokens into slots: slot 0 for the target, then one slot per landmark."""

from dataclasses import dataclass
from typing import Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gevlm.models.attention import BlockMask, compute_block_attention
from gevlm.models.layers import build_mlp, compute_segment_ids, to_additive_mask
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.pointer.inputs import LANDMARK_SLOT_COUNT

SLOT_COUNT = 1 + LANDMARK_SLOT_COUNT
_HEAD_COUNT = 4


@dataclass(frozen=True, kw_only=True)
class QuerySlots:
    """The query vectors and gates with which `RelationScorer` scores objects."""

    # The attention-pooled input embeddings of the query tokens that name each slot's object.
    name_embeddings: Float[Tensor, "queries slots backbone_hidden"]
    label_queries: Float[Tensor, "queries slots object_hidden"]  # matched with label keys
    object_queries: Float[Tensor, "queries slots object_hidden"]  # matched with view-invariant object keys
    view_queries: Float[Tensor, "queries slots object_hidden"]  # matched with view-dependent object features
    relation_queries: Float[Tensor, "queries landmarks pair_hidden"]  # matched with pair features
    landmark_gate_logits: Float[Tensor, "queries landmarks"]  # logit of P(text and scene have this landmark)
    comparison_parameters: Float[Tensor, "queries 3 object_hidden"]  # FiLM scale, FiLM shift and output weights
    heading_gate_logits: Float[Tensor, " queries"]  # logit of the heading view's weight against the room views
    # The target slot's three poolings, concatenated; an input of `CardinalityHead` and `SpeakerPositionHead`.
    pooled_target_states: Float[Tensor, "queries 3*text_hidden"]

    def select_queries(self, indices: Int[Tensor, " selected"] | slice) -> Self:
        return type(self)(**{name: tensor[indices] for name, tensor in vars(self).items()})

    def unsqueeze(self, dim: int) -> Self:
        return type(self)(**{name: tensor.unsqueeze(dim) for name, tensor in vars(self).items()})


class SlotEncoder(nn.Module):
    """One bidirectional transformer layer over the causal backbone's states, followed by attention pooling."""

    def __init__(self, config: PointerConfig, backbone_hidden_size: int) -> None:
        super().__init__()
        hidden_size = config.text_hidden_size
        # Three learned attention poolings of the query's tokens. Each slot has a name pooling, which also weights
        # `name_embeddings`, and a relation pooling; all slots share a sentence pooling. None is directly supervised.
        pooled_size = 3 * hidden_size
        self._query_vectors_size = 3 * config.object_hidden_size  # label, object and view queries
        target_size = self._query_vectors_size + 3 * config.object_hidden_size + 1
        landmark_size = self._query_vectors_size + config.pair_hidden_size + 1

        self.input_projection = nn.Sequential(
            nn.LayerNorm(backbone_hidden_size), nn.Linear(backbone_hidden_size, hidden_size)
        )
        self.dropout = nn.Dropout(config.dropout)
        self.qkv_projection = nn.Sequential(nn.LayerNorm(hidden_size), nn.Linear(hidden_size, 3 * hidden_size))
        self.attention_output = nn.Linear(hidden_size, hidden_size)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_size), build_mlp(hidden_size, 2 * hidden_size, hidden_size)
        )
        self.output_norm = nn.LayerNorm(hidden_size)
        self.pooling_projection = nn.Linear(hidden_size, 2 * SLOT_COUNT + 1)
        self.target_mlp = build_mlp(pooled_size, 2 * hidden_size, target_size)
        self.landmark_mlp = build_mlp(pooled_size, 2 * hidden_size, landmark_size)
        self.landmark_slot_embeddings = nn.Parameter(torch.zeros(LANDMARK_SLOT_COUNT, pooled_size))

    def forward(
        self,
        text_states: Float[Tensor, "tokens text_hidden"],
        token_embeddings: Float[Tensor, "tokens backbone_hidden"],
        lengths: Int[Tensor, " queries"],
    ) -> QuerySlots:
        """Pool the result of `encode_tokens` for each query. `token_embeddings` are centered and have unit length."""
        segment_ids = compute_segment_ids(lengths, len(text_states))
        query_token_mask = segment_ids == torch.arange(len(lengths), device=lengths.device)[:, None]
        pooling_mask = to_additive_mask(query_token_mask, torch.float32)[:, None]
        pooling_weights = (self.pooling_projection(text_states).T + pooling_mask).softmax(-1)
        name_pool, relation_pool, sentence_pool = (pooling_weights @ text_states).split([SLOT_COUNT, SLOT_COUNT, 1], 1)
        pooled = self.dropout(torch.cat([name_pool, relation_pool, sentence_pool.expand_as(name_pool)], -1))

        target_output = self.target_mlp(pooled[:, :1])
        landmark_output = self.landmark_mlp(pooled[:, 1:] + self.landmark_slot_embeddings)
        vectors_end = self._query_vectors_size
        query_vectors = torch.cat([target_output[..., :vectors_end], landmark_output[..., :vectors_end]], 1)
        label_queries, object_queries, view_queries = query_vectors.chunk(3, -1)
        return QuerySlots(
            name_embeddings=pooling_weights[:, :SLOT_COUNT] @ token_embeddings,
            label_queries=label_queries,
            object_queries=object_queries,
            view_queries=view_queries,
            relation_queries=landmark_output[..., vectors_end:-1],
            landmark_gate_logits=landmark_output[..., -1],
            comparison_parameters=target_output[:, 0, vectors_end:-1].unflatten(-1, (3, -1)),
            heading_gate_logits=target_output[:, 0, -1] + 2,  # the gate is open at initialization
            pooled_target_states=pooled[:, 0],
        )

    def encode_tokens(
        self, hidden_states: Float[Tensor, "*packs tokens backbone_hidden"], lengths: Int[Tensor, "*packs queries"]
    ) -> Float[Tensor, "*packs tokens text_hidden"]:
        """Run the transformer layer on the concatenated tokens of all queries."""
        segment_ids = compute_segment_ids(lengths, hidden_states.shape[-2])
        states = self.dropout(self.input_projection(hidden_states))
        query, key, value = self.qkv_projection(states).unflatten(-1, (3, _HEAD_COUNT, -1)).unbind(-3)
        block_mask = BlockMask.from_dense(segment_ids[..., None] == segment_ids[..., None, :], query.dtype)
        attended = compute_block_attention(query, key, value, block_mask, query.shape[-1] ** -0.5)
        states = states + self.dropout(self.attention_output(attended.flatten(-2)))
        return self.output_norm(states + self.dropout(self.feed_forward(states)))
