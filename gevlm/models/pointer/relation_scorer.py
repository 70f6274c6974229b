"""Scoring of objects by their labels, their attributes and their spatial relations to a query's landmarks.

Every query is scored in `ROOM_VIEW_COUNT` views along the room's axes, which are then marginalized. A query with a
heading is also scored in that heading's view.

Einsum subscripts: q queries, s slots, k landmark slots, v views, i objects, j other objects, d features,
r pair features, p peer weightings (by label and by logit), o orderings. The leading axis b lets one implementation
score both kinds of view. Room views: b = 1, q = the query count, and v = `ROOM_VIEW_COUNT`. Heading views: b = the
number of queries with a heading, and q = v = 1.

A padding object has no label, so its label logit is about `MASKED_LOGIT`, which excludes it from every softmax.
"""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gevlm.models.layers import MASKED_LOGIT, build_mlp
from gevlm.models.object_attributes import ATTRIBUTE_COUNT
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.pointer.grounding_output import GroundingOutput
from gevlm.models.pointer.heads import CardinalityHead, SpeakerPositionHead
from gevlm.models.pointer.inputs import (
    LANDMARK_SLOT_COUNT,
    MIN_DETECTOR_SCORE,
    PAD_INDEX,
    ROOM_VIEW_COUNT,
    Cardinality,
    LabelInputs,
    QueryInputs,
    SceneInputs,
)
from gevlm.models.pointer.pair_features import (
    DIRECTION_COUNT,
    INVARIANT_PAIR_FEATURE_COUNT,
    ORDERING_COUNT,
    VIEW_OBJECT_FEATURE_COUNT,
    VIEW_PAIR_FEATURE_COUNT,
    compute_pair_geometry,
    compute_view_geometry,
)
from gevlm.models.pointer.scene_features import (
    EncodedLabels,
    InvariantFeatures,
    SceneFeatures,
    ViewFeatures,
    compute_label_weights,
)
from gevlm.models.pointer.slot_encoder import QuerySlots
from gevlm.models.vcpe import VCPE

_VCPE_HIDDEN_SIZE = 32
_VCPE_LENGTH_SCALE = 6.0  # meters
_NEIGHBOR_HIDDEN_SIZE = 16
_PAIRS_PER_CPU_CHUNK = 6000  # over all views; the pair MLP's intermediate tensors then stay in the CPU's cache
_SELF_LANDMARK_LOGIT = -30.0  # prevents an object from being its own landmark
_MIN_RELATION_SCORE = -15.0  # bounds the penalty of an object that is its own only possible landmark
_LABEL_PEER_MARGIN, _OBJECT_PEER_MARGIN = 3, 2  # the distance below the maximum logit at which a peer weight is 0.5
# Three rank features per ordering; right, ahead, proximity and cosine per landmark; the peer weight and exp(margin).
_COMPARISON_FEATURE_COUNT = 3 * ORDERING_COUNT + 4 * LANDMARK_SLOT_COUNT + 2
_COMPARISON_SCALE_EXPONENT = -0.25  # not the usual -0.5; trained weights depend on it
# Weights on the similarity to a label's canonical name and to its synonyms. The label itself has weight 1.
_CANONICAL_NAME_WEIGHT = 0.92
_SYNONYM_WEIGHT = 0.8


@dataclass(frozen=True, kw_only=True)
class LabelMatch:
    """How well each slot matches each label, or each object's labels."""

    logits: Float[Tensor, "queries slots candidates"]
    name_similarities: Float[Tensor, "queries slots candidates"]  # weighted cosine similarity of the best name


@dataclass(frozen=True, kw_only=True)
class _ViewScores:
    object_logits: Float[Tensor, "batch queries views objects"]
    # Unnormalized probabilities, indexed [target, landmark]; no gradient.
    landmark_weights: Float[Tensor, "batch queries landmarks views objects objects"]


class RelationScorer(nn.Module):
    def __init__(self, config: PointerConfig, backbone_hidden_size: int) -> None:
        super().__init__()
        hidden_size, pair_size = config.object_hidden_size, config.pair_hidden_size
        self.state_projection = nn.Sequential(
            nn.LayerNorm(backbone_hidden_size), nn.Linear(backbone_hidden_size, hidden_size)
        )
        self.label_projection = nn.Linear(backbone_hidden_size, hidden_size)
        self.attribute_projection = nn.Linear(ATTRIBUTE_COUNT + hidden_size, hidden_size)
        self.key_projection = nn.Sequential(nn.GELU(), nn.Linear(hidden_size, hidden_size))
        self.dropout = nn.Dropout(config.dropout)
        # The log of the factor that converts a name's cosine similarity to a logit; initially log(10).
        self.log_name_scale = nn.Parameter(torch.tensor(2.3))
        self.detector_score_weight = nn.Parameter(torch.tensor(1.5))

        view_input_size = hidden_size + VIEW_OBJECT_FEATURE_COUNT + DIRECTION_COUNT * _NEIGHBOR_HIDDEN_SIZE
        self.vcpe: VCPE | None = None
        if config.vcpe:
            self.vcpe = VCPE(
                frequency_count=32, hidden_size=_VCPE_HIDDEN_SIZE, head_count=2, length_scale=_VCPE_LENGTH_SCALE
            )
            view_input_size += _VCPE_HIDDEN_SIZE
        self.neighbor_projection = nn.Linear(hidden_size, _NEIGHBOR_HIDDEN_SIZE)
        self.view_object_mlp = build_mlp(view_input_size, 2 * hidden_size, hidden_size)
        self.view_prior = nn.Linear(hidden_size, 1)  # for each object, the logit of P(view | it is the target)

        self.invariant_pair_projection = nn.Linear(INVARIANT_PAIR_FEATURE_COUNT, pair_size)
        self.view_pair_projection = nn.Linear(VIEW_PAIR_FEATURE_COUNT, pair_size, bias=False)
        # Each object's additive term in a pair's features: one as the target, and one as the landmark.
        self.endpoint_projection = nn.Linear(hidden_size, 2 * pair_size)
        self.pair_output = nn.Linear(pair_size, pair_size)

        self.comparison_input = nn.Linear(_COMPARISON_FEATURE_COUNT, hidden_size)
        self.comparison_output = nn.Linear(hidden_size, hidden_size)
        self.cardinality_head = CardinalityHead(config)
        self.speaker_position_head = SpeakerPositionHead(config)

    def encode_labels(
        self, labels: LabelInputs[Tensor], name_embeddings: Float[Tensor, "names backbone_hidden"]
    ) -> EncodedLabels:
        """Compute each label's key from its canonical name. `name_embeddings` are unit vectors."""
        canonical_embeddings = name_embeddings[labels.name_indices[:, 0]]
        keys = self.label_projection(canonical_embeddings * name_embeddings.shape[1] ** 0.5)
        return EncodedLabels(inputs=labels, name_embeddings=name_embeddings, keys=keys)

    def compute_scene_features(
        self,
        scene: SceneInputs[Tensor],
        labels: EncodedLabels,
        object_states: Float[Tensor, "objects backbone_hidden"],
    ) -> SceneFeatures:
        label_weights = compute_label_weights(scene)
        attribute_features = self.attribute_projection(torch.cat([scene.attributes, label_weights @ labels.keys], -1))
        object_keys = self.key_projection(attribute_features + self.dropout(self.state_projection(object_states)))
        pair_geometry = compute_pair_geometry(scene)
        invariant = InvariantFeatures(
            inputs=scene,
            labels=labels,
            object_keys=object_keys,
            pair_geometry=pair_geometry,
            pair_features=_project_first_axis(self.invariant_pair_projection, pair_geometry.features),
        )
        room_headings = torch.arange(ROOM_VIEW_COUNT, device=object_keys.device) * (2 * math.pi / ROOM_VIEW_COUNT)
        return SceneFeatures(invariant=invariant, room_views=self._compute_view_features(invariant, room_headings))

    def forward(self, features: SceneFeatures, slots: QuerySlots, queries: QueryInputs[Tensor]) -> GroundingOutput:
        invariant = features.invariant
        label_match = self.match_object_labels(slots, invariant)
        label_logits = label_match.logits
        # [queries, slots, objects]: each slot's score for each object, before any view or relation term.
        mention_logits = label_logits + _compute_scaled_dot_product(slots.object_queries, invariant.object_keys)
        heading_rows = queries.heading_indices
        position_logits = torch.zeros_like(label_logits[:, 0])
        if queries.positions is not None:
            peer_weights = _compute_peer_weights(label_logits[:, 0])
            position_logits = self.speaker_position_head(invariant.inputs, queries, slots, peer_weights)

        # Score every query in the room views, and marginalize over them under a learned prior.
        room_views = features.room_views.unsqueeze(0)
        room_scores = self._score_in_views(slots.unsqueeze(0), label_logits[None], mention_logits[None], room_views)
        view_log_priors = self.view_prior(features.room_views.object_features)[..., 0].log_softmax(0)
        view_object_logits = room_scores.object_logits[0] + position_logits[:, None] + view_log_priors
        object_logits = view_object_logits.logsumexp(1)
        object_log_probs = object_logits.log_softmax(-1)

        # Score each query that has a heading in that view too, and mix the two distributions by the heading gate.
        # `view_prior` is omitted, because it would favor the objects that are usually described from that heading.
        if len(heading_rows):
            heading_slots = slots.select_queries(heading_rows).unsqueeze(1)
            heading_views = self._compute_view_features(invariant, queries.headings[heading_rows].nan_to_num())
            heading_scores = self._score_in_views(
                heading_slots,
                label_logits[heading_rows, None],
                mention_logits[heading_rows, None],
                heading_views.unsqueeze(1),
            )
            gate_logits = heading_slots.heading_gate_logits
            heading_logits = heading_scores.object_logits[:, 0, 0] + position_logits[heading_rows]
            mixed_log_probs = torch.logaddexp(
                nn.functional.logsigmoid(gate_logits) + heading_logits.log_softmax(-1),
                nn.functional.logsigmoid(-gate_logits) + object_log_probs[heading_rows],
            )
            object_log_probs = _replace_heading_rows(object_log_probs, mixed_log_probs, queries)
            # `CardinalityHead` needs unnormalized logits, so interpolate them by the same gate.
            mixed_logits = object_logits[heading_rows].lerp(heading_logits, gate_logits.sigmoid())
            object_logits = _replace_heading_rows(object_logits, mixed_logits, queries)

        cardinality = self.cardinality_head(
            slots,
            object_logits=object_logits,
            label_logits=label_logits[:, 0],
            mention_logits=mention_logits[:, 0],
            name_similarities=label_match.name_similarities,
            object_mask=invariant.inputs.object_mask,
        )

        # Report the landmarks of the most probable target, in its most probable view.
        cardinality_probs = cardinality.cardinality_log_probs.exp()[..., None]
        object_probs = (
            cardinality_probs[:, Cardinality.ONE] * object_log_probs.exp()
            + cardinality_probs[:, Cardinality.MULTIPLE] * cardinality.match_logits.sigmoid()
        )
        rows, best_objects = torch.arange(len(object_probs), device=object_probs.device), object_probs.argmax(-1)
        best_views = view_object_logits[rows, :, best_objects].argmax(1)
        landmark_weights = room_scores.landmark_weights[0][rows, :, best_views, best_objects]
        if len(heading_rows):
            heading_landmarks = heading_scores.landmark_weights[:, 0, :, 0]
            # Not a slice of `rows`: with padding, `len(heading_rows)` may exceed the query count.
            heading_batch_indices = torch.arange(len(heading_rows), device=rows.device)
            heading_landmarks = heading_landmarks[heading_batch_indices, :, best_objects[heading_rows]]
            heading_landmarks = heading_landmarks.where(gate_logits[..., None] > 0, landmark_weights[heading_rows])
            landmark_weights = _replace_heading_rows(landmark_weights, heading_landmarks, queries)

        return GroundingOutput(
            object_log_probs=object_log_probs,
            view_log_probs=view_object_logits.log_softmax(1),
            mention_log_probs=mention_logits.log_softmax(-1),
            landmark_gate_logits=slots.landmark_gate_logits,
            landmark_log_probs=landmark_weights.log().log_softmax(-1),
            cardinality_log_probs=cardinality.cardinality_log_probs,
            match_logits=cardinality.match_logits,
        )

    def match_labels(self, slots: QuerySlots, labels: EncodedLabels) -> LabelMatch:
        """Match each slot with each of `labels`."""
        by_name = nn.functional.normalize(slots.name_embeddings, dim=-1) @ labels.name_embeddings.T
        by_alias = by_name[..., labels.inputs.name_indices]
        similarities = by_alias[..., 1].maximum(_CANONICAL_NAME_WEIGHT * by_alias[..., 0])
        similarities = similarities.maximum(_SYNONYM_WEIGHT * by_alias.amax(-1))
        name_logits = self.log_name_scale.exp() * similarities
        logits = name_logits + _compute_scaled_dot_product(slots.label_queries, labels.keys)
        return LabelMatch(logits=logits, name_similarities=similarities)

    def match_object_labels(self, slots: QuerySlots, features: InvariantFeatures) -> LabelMatch:
        """Match each slot with each object, marginalizing over the object's labels by their detector scores."""
        label_match, label_scores = self.match_labels(slots, features.labels), features.inputs.label_scores
        # `label_scores` is sparse, so gather each object's labels instead of broadcasting over all labels.
        label_indices = features.inputs.label_indices.clamp(min=0)
        is_padding = features.inputs.label_indices == PAD_INDEX
        scores = label_scores.gather(1, label_indices).masked_fill(is_padding, 0)
        score_logits = self.compute_detector_score_logits(scores).masked_fill(scores == 0, MASKED_LOGIT)
        name_similarities = label_match.name_similarities[..., label_indices] * (scores > 0)
        return LabelMatch(
            logits=(label_match.logits[..., label_indices] + score_logits).logsumexp(-1),
            name_similarities=name_similarities.masked_fill(is_padding, -1).amax(-1),
        )

    def compute_detector_score_logits(self, scores: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """Return the term that a detector's score for a label adds to the label's logit."""
        return self.detector_score_weight * scores.clamp(min=MIN_DETECTOR_SCORE).log()

    def _compute_view_features(self, invariant: InvariantFeatures, headings: Float[Tensor, " views"]) -> ViewFeatures:
        geometry = compute_view_geometry(invariant.inputs, invariant.pair_geometry, headings)
        object_keys = invariant.object_keys
        neighbor_features = geometry.neighbor_weights @ self.neighbor_projection(object_keys)
        neighbor_features = neighbor_features.movedim(0, 2).flatten(2).tanh()
        object_inputs = [object_keys.expand(len(headings), -1, -1), geometry.object_features, neighbor_features]
        if self.vcpe is not None:
            scene = invariant.inputs
            object_inputs.append(self.vcpe(scene.centers, geometry.camera_from_room, scene.object_mask))
        object_features = self.view_object_mlp(torch.cat(object_inputs, -1))
        proximity = invariant.pair_geometry.proximity.expand(len(headings), -1, -1)
        return ViewFeatures(
            object_features=object_features,
            pair_features=self._encode_pairs(invariant, geometry.pair_features, object_features),
            pair_directions=torch.stack([*geometry.pair_directions, proximity], 2),
            orderings=geometry.orderings,
        )

    def _encode_pairs(
        self,
        invariant: InvariantFeatures,
        geometric_features: Float[Tensor, "view_pair_features views objects objects"],
        object_features: Float[Tensor, "views objects object_hidden"],
    ) -> Float[Tensor, "views objects objects pair_hidden"]:
        """Run the pair MLP. Its tensors are stored with the feature axis first, so that no pass transposes them."""
        target_terms, landmark_terms = self.endpoint_projection(object_features).movedim(-1, 0).contiguous().chunk(2)

        def encode_targets(view_features: Tensor, invariant_terms: Tensor, target_terms: Tensor) -> Tensor:
            hidden = _project_first_axis(self.view_pair_projection, view_features) + invariant_terms
            hidden = hidden.add_(target_terms[..., None]).add_(landmark_terms[:, :, None]).relu_()
            return _project_first_axis(self.pair_output, hidden, apply_relu=True)

        inputs = geometric_features, invariant.pair_features[:, None], target_terms
        # Chunking helps only a single scene on a CPU. `object_mask` is set for stacked packs, which run under `vmap`.
        if not object_features.is_cpu or invariant.inputs.object_mask is not None:
            return encode_targets(*inputs).movedim(0, -1)
        targets_per_chunk = math.ceil(_PAIRS_PER_CPU_CHUNK / object_features.shape[:2].numel())
        chunks = zip(*(tensor.split(targets_per_chunk, 2) for tensor in inputs), strict=True)
        return torch.cat([encode_targets(*chunk) for chunk in chunks], 2).movedim(0, -1)

    def _score_in_views(
        self,
        slots: QuerySlots,
        label_logits: Float[Tensor, "batch queries slots objects"],
        mention_logits: Float[Tensor, "batch queries slots objects"],
        views: ViewFeatures,
    ) -> _ViewScores:
        """Score each object as the target in each view. `slots` and `views` also have the leading batch axis."""
        scale = views.object_features.shape[-1] ** -0.5
        view_terms = torch.einsum("bqsd,bvid->bqsvi", slots.view_queries * scale, views.object_features)
        slot_logits = mention_logits[:, :, :, None] + view_terms

        # A softmax over each target's possible landmarks, written out because its logsumexp is needed too.
        joint_logits = torch.einsum("bqkr,bvijr->bqkvij", slots.relation_queries, views.pair_features)
        self_mask = _SELF_LANDMARK_LOGIT * torch.eye(joint_logits.shape[-1], device=joint_logits.device)
        joint_logits = (joint_logits + slot_logits[:, :, 1:, :, None].log_softmax(-1)).add_(self_mask)
        max_logits = joint_logits.detach().amax(-1, keepdim=True)
        landmark_weights = joint_logits.sub_(max_logits).exp_()
        weight_sums, landmark_weights = landmark_weights.sum(-1), landmark_weights.detach()
        relation_scores = (max_logits[..., 0] + weight_sums.log()).clamp(min=_MIN_RELATION_SCORE)

        landmark_gates = slots.landmark_gate_logits.sigmoid()[..., None, None]
        object_logits = slot_logits[:, :, 0] + (landmark_gates * relation_scores).sum(2)
        directions = torch.einsum("bqkvij,bvidj->bqvikd", landmark_weights, views.pair_directions)
        directions = directions * (landmark_gates / weight_sums.detach()).movedim(2, -1)[..., None]
        comparison_logits = self._compare_objects(slots, label_logits[:, :, 0], object_logits, directions, views)
        return _ViewScores(object_logits=object_logits + comparison_logits, landmark_weights=landmark_weights)

    def _compare_objects(
        self,
        slots: QuerySlots,
        target_label_logits: Float[Tensor, "batch queries objects"],
        object_logits: Float[Tensor, "batch queries views objects"],
        directions: Float[Tensor, "batch queries views objects landmarks 3"],
        views: ViewFeatures,
    ) -> Float[Tensor, "batch queries views objects"]:
        """Score the relations that involve more than two objects: rank among peers, and lying between landmarks.

        `directions` is the expectation of `views.pair_directions` over each slot's landmark, times the slot's gate.
        """
        # An object is ranked among its peers: the objects whose label logit (first weighting) or whose logit so far
        # (second weighting) is near the maximum.
        label_peer_weights = _compute_peer_weights(target_label_logits)[:, :, None].expand_as(object_logits)
        margins = object_logits.detach() - object_logits.detach().amax(-1, keepdim=True)
        peer_weights = torch.stack([label_peer_weights, (margins + _OBJECT_PEER_MARGIN).sigmoid()], 3)
        soft_ranks = torch.einsum("bqvpj,bvoij->bqvpoi", peer_weights, views.orderings).flatten(3, 4).mT
        # Negative where the object lies between two landmarks.
        direction_cosines = (directions[..., :2] * directions[..., :2].roll(1, -2)).sum(-1)
        features = [
            (-1.5 * soft_ranks).exp(),
            soft_ranks[..., :ORDERING_COUNT].clamp(max=6) / 2,
            directions.flatten(-2),
            direction_cosines,
            torch.stack([label_peer_weights, margins.exp()], -1),
        ]
        scale, shift, output_weights = slots.comparison_parameters[:, :, None, None].unbind(-2)
        hidden = self.comparison_input(torch.cat(features, -1)) + views.object_features[:, None]
        hidden = self.comparison_output((hidden * (1 + scale) + shift).relu()).relu()
        return (hidden * output_weights).sum(-1) * hidden.shape[-1] ** _COMPARISON_SCALE_EXPONENT


def _project_first_axis(
    linear: nn.Linear, features: Float[Tensor, "inputs ..."], apply_relu: bool = False
) -> Float[Tensor, "outputs ..."]:
    """Apply `linear` along axis 0 of `features`, and then ReLU if `apply_relu`.

    The result is a tensor view, so an in-place ReLU by the caller would cause a copy in the backward pass.
    """
    outputs = torch.bmm(linear.weight[None], features.flatten(1)[None])  # under `vmap`, `mm` would copy `features`
    if linear.bias is not None:
        outputs += linear.bias[:, None]
    return (outputs.relu_() if apply_relu else outputs).view(-1, *features.shape[1:])


def _replace_heading_rows(
    values: Float[Tensor, "queries ..."],
    heading_values: Float[Tensor, "headings ..."],
    queries: QueryInputs[Tensor],
) -> Float[Tensor, "queries ..."]:
    """Return `values`, with the row of the k-th query that has a heading replaced by `heading_values[k]`.

    The rows of `heading_values` that belong to the padding of `queries.heading_indices` are ignored.
    """
    has_heading = queries.headings.isfinite()
    rows = torch.arange(len(values), device=values.device)
    return torch.cat([values, heading_values])[(len(values) - 1 + has_heading.cumsum(0)).where(has_heading, rows)]


def _compute_peer_weights(label_logits: Float[Tensor, "*batch objects"]) -> Float[Tensor, "*batch objects"]:
    """Return weights near 1 for the objects whose label logit is close to the maximum, and near 0 for the rest."""
    return (label_logits - label_logits.amax(-1, keepdim=True) + _LABEL_PEER_MARGIN).sigmoid()


def _compute_scaled_dot_product(
    queries: Float[Tensor, "*batch hidden"], keys: Float[Tensor, "keys hidden"]
) -> Float[Tensor, "*batch keys"]:
    return (queries @ keys.T) * keys.shape[-1] ** -0.5
