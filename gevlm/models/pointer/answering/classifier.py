"""The network that answers a question from the objects, as seen from the speaker's pose if that is known.

Einsum subscripts: q questions, m mentions, i objects, j other objects, f features, s sides of all mentions.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from gevlm.models.layers import build_mlp, compute_log_weights
from gevlm.models.pointer.answer_vocabulary import NAME_FORM_COUNT, AnswerVocabulary
from gevlm.models.pointer.answering.encoders import HIDDEN_SIZE, EncodedObjects, EncodedTexts
from gevlm.models.pointer.pair_features import INVARIANT_PAIR_FEATURE_COUNT, PairGeometry

_SIDE_COUNT = 9  # anywhere, four quadrants and four half-planes
_SPEAKER_FEATURE_COUNT = 29
_RELATION_FEATURE_COUNT = INVARIANT_PAIR_FEATURE_COUNT + 10
_RELATION_HIDDEN_SIZE = 32
_POOLING_COUNT = 3  # the first is the object that the question is about
_MAX_COUNT = 10  # larger counts share one class
_COUNT_FEATURE_COUNT = _MAX_COUNT + 2
_OUTPUT_HIDDEN_SIZE = 192
_MIN_LABEL_PROBABILITY = 1e-9


class SpeakerPoses(NamedTuple):
    """In the room frame. Unknown values are NaN."""

    headings: Float[Tensor, " questions"]
    positions: Float[Tensor, "questions 2"]


@dataclass(frozen=True, kw_only=True)
class AnswerOutput:
    """The literals and the labels share one softmax. A label stands for all answers that end with its name."""

    literal_log_probs: Float[Tensor, "questions literals"]
    label_log_probs: Float[Tensor, "questions labels"]
    label_states: Float[Tensor, "questions labels hidden"]  # the input of `score_phrasings`
    named_object_log_probs: Float[Tensor, "questions objects"]  # `label_log_probs` before the sum over objects
    focus_log_probs: Float[Tensor, "questions objects"]

    def select_questions(self, rows: slice) -> Self:
        return type(self)(**{name: tensor[rows] for name, tensor in vars(self).items()})


class _ConditionedMlp(nn.Module):
    """A residual MLP on the objects, whose hidden units the question scales and shifts."""

    def __init__(self) -> None:
        super().__init__()
        self.input_projection = nn.Sequential(nn.LayerNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE))
        self.film_generator = nn.Linear(HIDDEN_SIZE, 2 * HIDDEN_SIZE)
        self.output_projection = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)

    def forward(self, states: Float[Tensor, "q i hidden"], condition: Float[Tensor, "q hidden"]) -> Tensor:
        scale, shift = self.film_generator(condition)[:, None].chunk(2, -1)
        return states + self.output_projection(torch.addcmul(shift, self.input_projection(states), 1 + scale).relu())


class AnswerClassifier(nn.Module):
    def __init__(self, vocabulary: AnswerVocabulary, dropout: float) -> None:
        super().__init__()
        self.speaker_projection = nn.Linear(_SPEAKER_FEATURE_COUNT, HIDDEN_SIZE, bias=False)
        self._mention_sizes = [HIDDEN_SIZE, HIDDEN_SIZE, 2 * _RELATION_HIDDEN_SIZE, _POOLING_COUNT + 2, _SIDE_COUNT]
        self.mention_projection = nn.Linear(HIDDEN_SIZE, sum(self._mention_sizes))
        self.attribute_mlp, self.relation_mlp = _ConditionedMlp(), _ConditionedMlp()
        self.relation_input = nn.Linear(_RELATION_FEATURE_COUNT, _RELATION_HIDDEN_SIZE)
        self.relation_output = nn.Linear(_RELATION_HIDDEN_SIZE, HIDDEN_SIZE, bias=False)
        self.object_norm = nn.LayerNorm(HIDDEN_SIZE)
        self.query_projection = nn.Linear(HIDDEN_SIZE, (_POOLING_COUNT + 2) * HIDDEN_SIZE)
        summary_size = (1 + _POOLING_COUNT) * HIDDEN_SIZE + _POOLING_COUNT + 1 + 2 * _COUNT_FEATURE_COUNT
        self.summary_projection = nn.Linear(summary_size, _OUTPUT_HIDDEN_SIZE)
        self.summary_gate = nn.Linear(HIDDEN_SIZE, _OUTPUT_HIDDEN_SIZE)
        self.summary_mlp = build_mlp(_OUTPUT_HIDDEN_SIZE, _OUTPUT_HIDDEN_SIZE, _OUTPUT_HIDDEN_SIZE)
        self.literal_head = nn.Linear(_OUTPUT_HIDDEN_SIZE, 1 + len(vocabulary.literals))
        self.label_condition = nn.Linear(_OUTPUT_HIDDEN_SIZE, HIDDEN_SIZE)
        self.phrasing_mlp = build_mlp(HIDDEN_SIZE, _OUTPUT_HIDDEN_SIZE, NAME_FORM_COUNT + len(vocabulary.prefixes))
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, poses: SpeakerPoses, texts: EncodedTexts, objects: EncodedObjects, pairs: PairGeometry
    ) -> AnswerOutput:
        sentences, matches = texts.sentence_states, texts.mention_matches
        mention_terms, landmark_queries, relation_film, mention_logits, side_logits = self.mention_projection(
            texts.mention_states
        ).split(self._mention_sizes, -1)
        is_mentioned, has_mention = (2 * matches).clamp(max=1), matches.amax(-1, keepdim=True) > 0
        object_biases = compute_log_weights(objects.scores)
        speaker_features = _compute_speaker_features(poses, objects)
        states = objects.states + self.speaker_projection(speaker_features) + matches.mT @ mention_terms
        states = self.attribute_mlp(states, sentences)

        # Relate each object to the instance of each mention that is nearby and fits the text.
        landmark_logits = landmark_queries @ states.mT / HIDDEN_SIZE**0.5 + compute_log_weights(is_mentioned)
        landmark_probs = (landmark_logits + object_biases).softmax(-1)
        scale, shift = relation_film[:, :, None].chunk(2, -1)
        relations = self.relation_input(_compute_relation_features(poses, objects, pairs, landmark_probs))
        relations = torch.addcmul(shift, relations, 1 + scale).relu() * has_mention[..., None]
        states = self.object_norm(self.relation_mlp(states + self.relation_output(relations.sum(1)), sentences))

        queries = self.query_projection(sentences).unflatten(-1, (-1, HIDDEN_SIZE))
        logits = queries @ states.mT / HIDDEN_SIZE**0.5 + 4 * mention_logits.mT @ is_mentioned
        pooling_logits, named_logits = logits[:, :_POOLING_COUNT] + object_biases, logits[:, -2] + object_biases
        memberships = (logits[:, -1] - 4).sigmoid() * objects.scores
        side_counts = (is_mentioned * objects.scores) @ speaker_features[..., :_SIDE_COUNT].round()
        side_probs = (3 * side_logits - 20 * ~has_mention).flatten(1).softmax(-1)
        summary = [
            sentences,
            (pooling_logits.softmax(-1) @ states).flatten(1),
            torch.cat([pooling_logits.logsumexp(-1), named_logits.logsumexp(-1, keepdim=True)], -1) / 4,
            _encode_counts(memberships.sum(-1)),
            torch.einsum("qs,qsf->qf", side_probs, _encode_counts(side_counts.flatten(1))),
        ]
        hidden = self.summary_projection(self.dropout(torch.cat(summary, -1))) * (1 + self.summary_gate(sentences))
        hidden = self.dropout(hidden + self.summary_mlp(hidden))

        literal_logits = self.literal_head(hidden)
        log_probs = torch.cat([literal_logits[:, 1:], literal_logits[:, :1] + named_logits], -1).log_softmax(-1)
        literal_log_probs, named_log_probs = log_probs.tensor_split([literal_logits.shape[1] - 1], -1)
        object_weights = named_logits.softmax(-1)[:, None] * objects.label_weights.T
        label_probs = object_weights.sum(-1).clamp(min=_MIN_LABEL_PROBABILITY)
        return AnswerOutput(
            literal_log_probs=literal_log_probs,
            label_log_probs=named_log_probs.logsumexp(-1, keepdim=True) + label_probs.log(),
            label_states=object_weights @ states / label_probs[..., None] + self.label_condition(hidden)[:, None],
            named_object_log_probs=named_log_probs,
            focus_log_probs=pooling_logits[:, 0].log_softmax(-1),
        )

    def score_phrasings(
        self, output: AnswerOutput, label_indices: Int[Tensor, "questions selected"]
    ) -> tuple[Float[Tensor, "questions selected forms"], Float[Tensor, "questions selected prefixes"]]:
        """Return the log-probabilities of the name forms and of the prefixes, given each of `label_indices`."""
        rows = torch.arange(len(label_indices), device=label_indices.device)[:, None]
        logits = self.phrasing_mlp(self.dropout(output.label_states[rows, label_indices]))
        return logits[..., :NAME_FORM_COUNT].log_softmax(-1), logits[..., NAME_FORM_COUNT:].log_softmax(-1)


def _compute_speaker_features(
    poses: SpeakerPoses, objects: EncodedObjects
) -> Float[Tensor, "questions objects speaker_features"]:
    """Describe the directions of each box's center and nearest point. Without a pose, only the first feature is set."""
    offsets = objects.centers - poses.positions.nan_to_num()[:, None]
    nearest_offsets = offsets - offsets.clamp(-objects.half_extents, objects.half_extents)
    cos, sin = (values.nan_to_num()[:, None] for values in (poses.headings.cos(), poses.headings.sin()))
    features = []
    for x, y in (offsets.unbind(-1), nearest_offsets.unbind(-1)):
        distances = torch.hypot(x, y)
        ahead, left = (cos * x + sin * y) / (distances + 0.05), (cos * y - sin * x) / (distances + 0.05)
        cosines = (ahead, left, -ahead, -left)
        features += [(12 * (cosine - 0.65)).sigmoid() for cosine in cosines]
        features += [(12 * (cosine - 0.2)).sigmoid() for cosine in cosines]
        features += [ahead, left, ahead * left, (-distances).exp()]
    features += [(-5 * distances).exp(), (distances / 3).tanh(), (distances + 0.2).log() / 2]
    has_position = poses.positions[:, :1].isfinite()
    posed_features = torch.stack([*features, torch.ones_like(distances)], -1) * has_position[..., None]
    return nn.functional.pad(posed_features, (1, 0), value=1)


def _compute_relation_features(
    poses: SpeakerPoses,
    objects: EncodedObjects,
    pairs: PairGeometry,
    landmark_probs: Float[Tensor, "questions mentions objects"],
) -> Float[Tensor, "questions mentions objects relation_features"]:
    """Average each object's pair features over the possible landmarks, which are weighted by their proximity too."""
    affinities = pairs.proximity + 0.03 * (1 - torch.eye(len(pairs.proximity), device=landmark_probs.device))
    channels = torch.cat([pairs.features, objects.centers.T[:, None].expand(-1, len(affinities), -1)]) * affinities
    weight_sums = landmark_probs @ affinities.T + 1e-3
    means = torch.einsum("qmj,fij->fqmi", landmark_probs, channels) / weight_sums
    (landmark_x, landmark_y), (object_x, object_y) = means[-2:], objects.centers.T
    x, y = object_x - landmark_x, object_y - landmark_y
    # People judge left and right along their line of sight to the landmark, by default from the room's center.
    viewer_x, viewer_y = poses.positions.nan_to_num().T[..., None, None]
    sight_angles = torch.atan2(landmark_y - viewer_y, landmark_x - viewer_x + 1e-6).detach()
    wall_angles = (sight_angles / (math.pi / 2)).round() * (math.pi / 2)
    distances, features = (x * x + y * y + 0.04).sqrt(), [weight_sums.log() / 3, landmark_probs]
    headings = poses.headings[:, None, None]
    for angles in (sight_angles, wall_angles, headings.where(headings.isfinite(), wall_angles)):
        cos, sin = angles.cos(), angles.sin()
        features += [2 * (cos * x + sin * y) / distances, 2 * (cos * y - sin * x) / distances]
    features += [features[-1].abs(), features[-2].abs()]
    return torch.cat([means[:-2], torch.stack(features)]).movedim(0, -1)


def _encode_counts(counts: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape count_features"]:
    """Return a soft one-hot encoding of `counts`, and their parity."""
    offsets = counts.clamp(max=_MAX_COUNT)[..., None] - torch.arange(_MAX_COUNT + 1, device=counts.device)
    return 3 * torch.cat([(-2 * offsets.square()).exp(), (math.pi * counts.detach()[..., None]).cos()], -1)
