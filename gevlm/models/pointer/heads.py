"""Output heads of the pointer model: cardinality, speaker position and text generation."""

from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from gevlm.data.evidence import EVIDENCE_SLOT_COUNT, SUMMARY_FEATURE_COUNT
from gevlm.models.layers import MASKED_LOGIT, build_mlp
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.pointer.inputs import EVIDENCE_FEATURE_COUNT, Cardinality, GenerationInputs, QueryInputs, SceneInputs
from gevlm.models.pointer.pair_features import compute_horizontal_extents
from gevlm.models.pointer.slot_encoder import QuerySlots

# Fixed scales and offsets that set the magnitudes at initialization. Trained weights depend on them, as they do on
# the literal factors below, which bring each input feature to about unit range.
_OUTPUT_WEIGHT_OFFSET = 0.1
_MARGIN_RESIDUAL_WEIGHT = 0.5
_CARDINALITY_LOGIT_SCALE = 2
_EVIDENCE_EMBEDDING_SCALE = 0.3  # three times that of object tokens


@dataclass(frozen=True, kw_only=True)
class CardinalityOutput:
    cardinality_log_probs: Float[Tensor, "queries cardinalities"]
    match_logits: Float[Tensor, "queries objects"]  # that the text is true of the object


class CardinalityHead(nn.Module):
    """Predicts a query's `Cardinality` and which objects match it, from the scores before the softmax over objects."""

    FEATURE_COUNT = 9
    HIDDEN_SIZE = 48

    def __init__(self, config: PointerConfig) -> None:
        super().__init__()
        hidden_size = self.HIDDEN_SIZE
        self.film_generator = build_mlp(3 * config.text_hidden_size, 2 * hidden_size, 4 * hidden_size)
        self.feature_projection = nn.Linear(self.FEATURE_COUNT, hidden_size)
        self.hidden_projection = nn.Linear(hidden_size, hidden_size)
        self.classifier = build_mlp(2 * hidden_size + 4, 2 * hidden_size, len(Cardinality))

    def forward(
        self,
        slots: QuerySlots,
        *,
        object_logits: Float[Tensor, "queries objects"],
        label_logits: Float[Tensor, "queries objects"],
        mention_logits: Float[Tensor, "queries objects"],
        name_similarities: Float[Tensor, "queries slots objects"],
        object_mask: Bool[Tensor, " objects"] | None,
    ) -> CardinalityOutput:
        """`object_logits` are the final scores; `label_logits` and `mention_logits` are those of the target slot."""
        non_mention_logits = object_logits - mention_logits
        object_margins = object_logits - object_logits.amax(-1, keepdim=True)
        label_margins = label_logits - label_logits.amax(-1, keepdim=True)
        landmark_gates = slots.landmark_gate_logits.sigmoid()
        # A soft count of the active landmark slots whose name matches no object's label.
        unmatched_landmark_counts = (landmark_gates * (1 - name_similarities[:, 1:].amax(-1))).sum(-1, keepdim=True)
        features = [
            object_logits / 5,
            label_logits / 5,
            non_mention_logits / 3,
            object_margins.clamp(min=-12) / 3,
            label_margins.clamp(min=-12) / 3,
            object_margins.exp(),
            label_margins.exp(),
            4 * name_similarities[:, 0] - 2,
            unmatched_landmark_counts.expand_as(object_margins),
        ]
        conditioning = self.film_generator(slots.pooled_target_states)[:, None]
        scale, shift, output_weights, text_features = conditioning.chunk(4, -1)
        hidden = (self.feature_projection(torch.stack(features, -1)) * (1 + scale) + shift).relu()
        hidden = self.hidden_projection(hidden).relu()
        match_logits = (hidden * (output_weights + _OUTPUT_WEIGHT_OFFSET)).sum(-1)
        match_logits = match_logits + _MARGIN_RESIDUAL_WEIGHT * object_margins.clamp(min=-30)
        if object_mask is not None:
            match_logits = match_logits.where(object_mask, MASKED_LOGIT)

        top_two_logits = nn.functional.pad(match_logits, (0, 1), value=-30).topk(2).values  # a scene may have 1 object
        pooled_hidden = (object_margins.detach().softmax(-1)[..., None] * hidden).sum(1)
        summary = [text_features[:, 0], pooled_hidden, (top_two_logits / 4).clamp(-3, 3), 2 * top_two_logits.sigmoid()]
        return CardinalityOutput(
            cardinality_log_probs=(_CARDINALITY_LOGIT_SCALE * self.classifier(torch.cat(summary, -1))).log_softmax(-1),
            match_logits=match_logits,
        )


class SpeakerPositionHead(nn.Module):
    """Scores objects relative to the speaker's position, for texts such as "nearest me" and "behind me".

    The position is not a backbone token, so one cached scene prefix serves every position.
    """

    FEATURE_COUNT = 15
    HIDDEN_SIZE = 32

    def __init__(self, config: PointerConfig) -> None:
        super().__init__()
        hidden_size = self.HIDDEN_SIZE
        self.weight_generator = build_mlp(
            3 * config.text_hidden_size, 2 * hidden_size, self.FEATURE_COUNT + hidden_size
        )
        self.feature_mlp = build_mlp(self.FEATURE_COUNT, hidden_size, hidden_size)

    def forward(
        self,
        scene: SceneInputs[Tensor],
        queries: QueryInputs[Tensor],
        slots: QuerySlots,
        peer_weights: Float[Tensor, "queries objects"],
    ) -> Float[Tensor, "queries objects"]:
        """Return logits, which are 0 for a query without a position.

        An object's distance rank is the sum of `peer_weights` over the nearer (or farther) objects.
        """
        assert queries.positions is not None
        features = compute_speaker_features(scene, queries, peer_weights.detach())
        hidden = torch.cat([features, self.feature_mlp(features)], -1)
        logits = (hidden * self.weight_generator(slots.pooled_target_states)[:, None]).sum(-1)
        return logits * queries.positions[:, :1].isfinite()


def compute_speaker_features(
    scene: SceneInputs[Tensor], queries: QueryInputs[Tensor], peer_weights: Float[Tensor, "queries objects"]
) -> Float[Tensor, "queries objects speaker_features"]:
    """Return each object's distance from the speaker, its soft distance rank among its peers, and its direction."""
    assert queries.positions is not None
    offsets = scene.centers[:, :2] - queries.positions.nan_to_num()[:, None]
    center_distances = offsets.norm(dim=-1)
    box_gaps = (offsets.abs() - compute_horizontal_extents(scene.sizes, scene.yaws) / 2).clamp(min=0).norm(dim=-1)
    distances = (center_distances + box_gaps) / 2
    is_farther_logits = (distances[:, :, None] - distances[:, None]) * 12  # [query, object, other]
    nearer_peer_counts, farther_peer_counts = (
        ((sign * is_farther_logits - 2).sigmoid() * peer_weights[:, None]).sum(-1) for sign in (1, -1)
    )
    distance_features = [
        (-box_gaps).exp(),
        (-3 * box_gaps).exp(),
        (distances / 4).tanh(),
        (-2 * nearer_peer_counts).exp(),
        (-2 * farther_peer_counts).exp(),
        nearer_peer_counts.clamp(max=4) / 4,
        farther_peer_counts.clamp(max=4) / 4,
    ]

    # Both are 0 for a query without a heading, and so are its directions.
    cos, sin = queries.headings.cos().nan_to_num()[:, None], queries.headings.sin().nan_to_num()[:, None]
    x, y = (offsets / (center_distances[..., None] + 0.1)).unbind(-1)
    ahead, left = cos * x + sin * y, cos * y - sin * x
    directions = torch.stack([ahead, left, -ahead, -left], -1)
    features = [torch.stack(distance_features, -1), directions.clamp(min=0), (8 * directions - 4).sigmoid()]
    return 2 * torch.cat(features, -1)


class TextGenerationHead(nn.Module):
    """Next-token logits from the backbone's LM head, conditioned on the evidence, with a copy mechanism for labels."""

    HIDDEN_SIZE = 256
    COPY_LOGIT_SCALE = 6.0  # multiplies the output of `copy_projection`
    CONTINUE_LOGIT_BIAS = 6.0  # added to the logit of the next token of a partly copied label

    def __init__(self, backbone_hidden_size: int, has_all_layers: bool) -> None:
        """Unless `has_all_layers`, the backbone's states do not predict tokens, so their weight starts at 0."""
        super().__init__()
        hidden_size = self.HIDDEN_SIZE
        self.evidence_projection = build_mlp(
            EVIDENCE_FEATURE_COUNT + SUMMARY_FEATURE_COUNT, hidden_size // 2, backbone_hidden_size
        )
        self.film_generator = nn.Sequential(
            nn.LayerNorm(backbone_hidden_size), nn.Linear(backbone_hidden_size, 2 * hidden_size)
        )
        self.evidence_encoder = build_mlp(
            EVIDENCE_SLOT_COUNT * EVIDENCE_FEATURE_COUNT + SUMMARY_FEATURE_COUNT, hidden_size, hidden_size
        )
        self.residual_mlp = build_mlp(hidden_size + 2, 2 * hidden_size, hidden_size)
        self.output_projection = nn.Linear(hidden_size, backbone_hidden_size)
        self.copy_projection = nn.Linear(hidden_size, EVIDENCE_SLOT_COUNT + 1)
        self.backbone_state_weight = nn.Parameter(torch.tensor(float(has_all_layers)))

    def embed_evidence(
        self, inputs: GenerationInputs[Tensor]
    ) -> Float[Tensor, "prompts*evidence_slots backbone_hidden"]:
        """Return the learned part of each evidence token, which is added to its label's embedding."""
        summary_features = inputs.summary_features[:, None].expand(-1, EVIDENCE_SLOT_COUNT, -1)
        return _EVIDENCE_EMBEDDING_SCALE * self.evidence_projection(
            torch.cat([inputs.slot_features, summary_features], -1)
        ).flatten(0, 1)

    def forward(
        self,
        inputs: GenerationInputs[Tensor],
        hidden_states: Float[Tensor, "steps backbone_hidden"],
        prompt_indices: Int[Tensor, " steps"],
        previous_tokens: Int[Tensor, " steps"],
        lm_head_weight: Float[Tensor, "vocabulary backbone_hidden"],
    ) -> Float[Tensor, "steps vocabulary"]:
        """Return the logits of the token after each of `previous_tokens`, which is negative at an answer's start."""
        label_tokens = inputs.label_tokens[prompt_indices]
        is_previous_token = label_tokens == previous_tokens[:, None, None]
        continues_label = is_previous_token[..., :-1] & (label_tokens[..., 1:] >= 0)
        follows_label_token = is_previous_token.any((1, 2)) & (previous_tokens >= 0)
        copy_state = torch.stack([continues_label.any((1, 2)), follows_label_token], -1).float()

        evidence_features = torch.cat([inputs.slot_features.flatten(1), inputs.summary_features], -1)
        evidence_states = self.evidence_encoder(evidence_features)[prompt_indices]
        scale, shift = self.film_generator(hidden_states).chunk(2, -1)
        hidden = evidence_states * (1 + scale) + shift
        hidden = hidden + self.residual_mlp(torch.cat([hidden, copy_state], -1))
        output_states = self.output_projection(hidden) + self.backbone_state_weight * hidden_states
        logits = nn.functional.linear(output_states.to(lm_head_weight.dtype), lm_head_weight).float()

        # A label's first token can always be copied; a later token, only directly after its predecessor.
        is_copyable = torch.cat([label_tokens[..., :1] >= 0, continues_label], -1)
        start_logits, continue_logits = (self.COPY_LOGIT_SCALE * self.copy_projection(hidden)).split(
            [EVIDENCE_SLOT_COUNT, 1], -1
        )
        copy_logits = torch.cat(
            [
                start_logits[..., None],
                (continue_logits[..., None] + self.CONTINUE_LOGIT_BIAS).expand_as(continues_label),
            ],
            -1,
        )
        copy_bias = (nn.functional.softplus(copy_logits) * is_copyable).flatten(1)
        copied_tokens = label_tokens.clamp(min=0).flatten(1)
        return logits + torch.zeros_like(logits).scatter_reduce(1, copied_tokens, copy_bias, "amax")
