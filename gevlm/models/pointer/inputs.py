"""Input and target arrays of the pointer model. Importing this module loads no torch.

`ArrayT` is `np.ndarray` as built here, and `torch.Tensor` after `.to(device)`. Geometry is in meters and radians in the
room frame, so float32 is precise enough however far the scene is from its file's origin.

Each dataclass describes one scene. `collation.py` pads those of several scenes, and stacks them along a leading axis.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.data.deduplication import DeduplicatedScene
from gevlm.data.evidence import EVIDENCE_SLOT_COUNT, Evidence
from gevlm.data.scene import Scene
from gevlm.data.situation import SIDES
from gevlm.models.object_attributes import INTRINSIC_ATTRIBUTE_COUNT, compute_object_attributes
from gevlm.models.packs import TensorContainer
from gevlm.models.pointer.question_inputs import QuestionBatch
from gevlm.models.pointer.utterance import Utterance, transform_poses_to_room
from gevlm.models.tokenizer import TextTokenizer, pad_token_ids
from gevlm.text.labels import get_label_aliases

LANDMARK_SLOT_COUNT = 3
ROOM_VIEW_COUNT = 4  # headings along the room's axes, in which every query is scored
PAD_TOKEN = -1  # as in `pad_token_ids`
PAD_INDEX = -1  # pads `label_indices`, `output_indices` and `cardinalities`
EVIDENCE_PLACEHOLDER = -1  # marks the evidence slots in `GenerationInputs.tokens`
_SPEAKER_FEATURE_COUNT = len(SIDES) + 4
EVIDENCE_FEATURE_COUNT = EVIDENCE_SLOT_COUNT + 1 + INTRINSIC_ATTRIBUTE_COUNT + _SPEAKER_FEATURE_COUNT
MIN_DETECTOR_SCORE = 1e-3  # lower scores are raised to it, because 0 marks an absent label


class Cardinality(IntEnum):
    """The number of objects that a query refers to. The values are the class indices of `CardinalityHead`."""

    NONE = 0
    ONE = 1
    MULTIPLE = 2


@dataclass(frozen=True, kw_only=True)
class GenerationSample:
    """A prompt for text generation."""

    prompt: str
    evidence: Evidence
    answer: str | None = None  # the training target; None at inference


@dataclass(frozen=True, kw_only=True)
class LabelInputs[ArrayT](TensorContainer):
    """A set of distinct labels, each with the names that `get_label_aliases` returns for it."""

    name_tokens: Int[ArrayT, "names name_tokens"]  # padded with PAD_TOKEN
    # Rows of `name_tokens`. Column 0 is the canonical name, column 1 the label itself, and the rest are synonyms.
    name_indices: Int[ArrayT, "labels aliases"]


@dataclass(frozen=True, kw_only=True)
class SceneInputs[ArrayT](TensorContainer):
    """The inputs that do not depend on a query."""

    labels: LabelInputs[ArrayT]
    label_scores: Float[ArrayT, "objects labels"]  # detector scores; 0 where the object does not have the label
    label_indices: Int[ArrayT, "objects object_labels"]  # the columns of each object's highest `label_scores`
    attributes: Float[ArrayT, "objects attributes"]  # the columns are `object_attributes.ATTRIBUTE_NAMES`
    centers: Float[ArrayT, "objects 3"]
    sizes: Float[ArrayT, "objects 3"]
    yaws: Float[ArrayT, " objects"]
    half_extent: Float[ArrayT, " 2"]  # of the room, along x and y
    point_features: Float[ArrayT, "objects feature_dim"] | None = None  # NaN for an object that has none
    object_mask: Bool[ArrayT, " objects"] | None = None  # False for padding; None if the scene is not padded


@dataclass(frozen=True, kw_only=True)
class QueryInputs[ArrayT](TensorContainer):
    """Grounding queries about one scene."""

    tokens: Int[ArrayT, " tokens"]  # all queries, concatenated
    lengths: Int[ArrayT, " queries"]
    headings: Float[ArrayT, " queries"]  # NaN for a query without one
    heading_indices: Int[ArrayT, " headings"]  # the queries that have a heading, ascending; padded with 0
    # The speaker's x and y; NaN for a query without them. None if no query has them.
    positions: Float[ArrayT, "queries 2"] | None


@dataclass(frozen=True, kw_only=True)
class GenerationInputs[ArrayT](TensorContainer):
    """Text generation sequences. Each has a prompt, one placeholder per evidence slot and, in training, an answer."""

    tokens: Int[ArrayT, " tokens"]  # all sequences, concatenated
    lengths: Int[ArrayT, " prompts"]  # including the placeholders and the answer
    output_indices: Int[ArrayT, " answer_tokens"]  # the entries of `tokens` that precede an answer token or EOS
    label_tokens: Int[ArrayT, "prompts evidence_slots label_tokens"]  # padded with PAD_TOKEN
    slot_features: Float[ArrayT, "prompts evidence_slots evidence_features"]
    summary_features: Float[ArrayT, "prompts summary_features"]


@dataclass(frozen=True, kw_only=True)
class PointerInputs[ArrayT](TensorContainer):
    """The inputs of one forward pass."""

    scene: SceneInputs[ArrayT]
    queries: QueryInputs[ArrayT]
    generation: GenerationInputs[ArrayT] | None = None
    question_batch: QuestionBatch[ArrayT] | None = None  # only in training

    @property
    def is_stacked(self) -> bool:
        """Whether every array has a leading axis of packs."""
        return self.scene.centers.ndim > 2  # type: ignore[attr-defined]


@dataclass(frozen=True, kw_only=True)
class PointerTargets[ArrayT](TensorContainer):
    """Supervision for `QueryInputs`."""

    target_indices: Int[ArrayT, " queries"]  # the first True in `target_mask`, or 0 if there is none
    cardinalities: Int[ArrayT, " queries"]  # `Cardinality` values
    target_mask: Bool[ArrayT, "queries objects"]
    has_all_targets: Bool[ArrayT, " queries"]  # the objects outside `target_mask` are known negatives
    landmark_mask: Bool[ArrayT, "queries landmarks objects"]  # the objects that each landmark mention may refer to
    has_all_landmarks: Bool[ArrayT, " queries"]  # the text is known to mention no other landmark
    # The room views near the heading that the text assumes (`GroundingSample.view_label_heading`); all if it is None.
    view_mask: Bool[ArrayT, "queries views"]

    @property
    def query_count(self) -> int:
        return int((self.cardinalities != PAD_INDEX).sum())  # type: ignore[attr-defined]

    @property
    def loss_normalizer(self) -> int:
        """This pack's contribution to the denominator of a step's mean loss."""
        return self.query_count


def build_pointer_inputs(
    deduplicated: DeduplicatedScene, utterances: Sequence[Utterance], tokenizer: TextTokenizer
) -> PointerInputs[np.ndarray]:
    return PointerInputs(
        scene=build_scene_inputs(deduplicated, tokenizer),
        queries=build_query_inputs(deduplicated.scene, utterances, tokenizer),
    )


def build_scene_inputs(deduplicated: DeduplicatedScene, tokenizer: TextTokenizer) -> SceneInputs[np.ndarray]:
    scene, room_frame = deduplicated.scene, deduplicated.scene.room_frame
    labels = deduplicated.labels
    column_by_label = {label: column for column, label in enumerate(labels)}
    label_scores = np.zeros((len(scene), len(labels)), np.float32)
    for row, score_by_label in zip(label_scores, deduplicated.label_scores, strict=True):
        for label, score in score_by_label.items():
            row[column_by_label[label]] = max(score, MIN_DETECTOR_SCORE)
    # For each object, a score-weighted count of the objects that have its top label.
    top_label_score_sums = label_scores.sum(0)[label_scores.argmax(1)]
    max_labels_per_object = max(map(len, deduplicated.label_scores))
    return SceneInputs(
        labels=build_label_inputs(labels, tokenizer),
        label_scores=label_scores,
        label_indices=np.argsort(-label_scores, kind="stable")[:, :max_labels_per_object].copy(),
        attributes=compute_object_attributes(scene, top_label_score_sums),
        centers=room_frame.centers.astype(np.float32),
        sizes=room_frame.sizes.astype(np.float32),
        yaws=room_frame.yaws.astype(np.float32),
        half_extent=room_frame.half_extent.astype(np.float32),
        point_features=None if scene.features is None else scene.features.values,
    )


def build_label_inputs(labels: Sequence[str], tokenizer: TextTokenizer) -> LabelInputs[np.ndarray]:
    """Tokenize the names of `labels`, which must be distinct and normalized."""
    names_by_label = [get_label_aliases(label) for label in labels]
    canonical_names = [names[0] for names in names_by_label]
    aliases = sorted({alias for names in names_by_label for alias in names[1:]})
    row_by_alias = {alias: row for row, alias in enumerate(aliases, start=len(labels))}
    name_indices = pad_token_ids(
        [[row, *(row_by_alias[alias] for alias in names[1:])] for row, names in enumerate(names_by_label)]
    )
    return LabelInputs(
        name_tokens=pad_token_ids([tokenizer.encode(name) for name in (*canonical_names, *aliases)]),
        name_indices=np.where(name_indices == PAD_TOKEN, name_indices[:, :1], name_indices),
    )


def build_query_inputs(
    scene: Scene, utterances: Sequence[Utterance], tokenizer: TextTokenizer
) -> QueryInputs[np.ndarray]:
    """Tokenize `utterances`, and transform their poses into the room frame of `scene`."""
    token_lists = [tokenizer.encode(utterance.text) for utterance in utterances]
    headings, positions = transform_poses_to_room(scene, utterances)
    return QueryInputs(
        tokens=np.array([token for tokens in token_lists for token in tokens], int),
        lengths=np.array([len(tokens) for tokens in token_lists], int),
        headings=headings,
        heading_indices=np.flatnonzero(np.isfinite(headings)),
        positions=positions if np.isfinite(positions).any() else None,
    )


def build_generation_inputs(
    samples: Sequence[GenerationSample], tokenizer: TextTokenizer
) -> GenerationInputs[np.ndarray]:
    sequences, is_output, label_tokens, slot_features = [], [], [], []
    scene: Scene | None = None
    for sample in samples:
        answer_tokens = tokenizer.encode(sample.answer) if sample.answer else []
        slot_indices, labels = sample.evidence.get_slot_indices(), sample.evidence.relations.labels
        placeholders = [EVIDENCE_PLACEHOLDER] * EVIDENCE_SLOT_COUNT
        sequences.append([*tokenizer.encode(sample.prompt), *placeholders, *answer_tokens])
        is_output.append(np.arange(len(sequences[-1]))[::-1] <= len(answer_tokens))
        label_tokens += [[] if index is None else tokenizer.encode(labels[index]) for index in slot_indices]
        if scene is not sample.evidence.relations.scene:  # consecutive samples usually share a scene
            scene = sample.evidence.relations.scene
            object_attributes = compute_object_attributes(scene, np.ones(len(scene)))
        slot_features.append(_compute_slot_features(sample.evidence, slot_indices, object_attributes))
    return GenerationInputs(
        tokens=np.concatenate(sequences),
        lengths=np.array([len(sequence) for sequence in sequences]),
        output_indices=np.flatnonzero(np.concatenate(is_output)),
        label_tokens=pad_token_ids(label_tokens).reshape(len(samples), EVIDENCE_SLOT_COUNT, -1),
        slot_features=np.array(slot_features, np.float32),
        summary_features=np.array([sample.evidence.compute_summary_features() for sample in samples], np.float32),
    )


def _compute_slot_features(
    evidence: Evidence, slot_indices: list[int | None], object_attributes: Float[np.ndarray, "objects attributes"]
) -> Float[np.ndarray, "evidence_slots evidence_features"]:
    """Return each slot's one-hot index, filled flag, intrinsic attributes and speaker-relative features."""
    speaker_pose = evidence.speaker_pose
    is_filled = np.array([[index is not None] for index in slot_indices])
    object_indices = [index or 0 for index in slot_indices]  # `is_filled` masks the empty slots
    speaker_features = np.zeros((EVIDENCE_SLOT_COUNT, _SPEAKER_FEATURE_COUNT))
    if speaker_pose:
        bearings, gaps = speaker_pose.bearings[object_indices], speaker_pose.gaps[object_indices]
        speaker_features[:, : len(SIDES)] = speaker_pose.side_indices[object_indices, None] == np.arange(len(SIDES))
        speaker_features[:, len(SIDES) :] = np.stack(
            [2 * np.cos(bearings), np.tanh(8 * np.sin(bearings)), np.tanh(4 * gaps - 3), gaps / 3], -1
        )
    attributes = object_attributes[object_indices, :INTRINSIC_ATTRIBUTE_COUNT]
    return np.hstack([np.eye(EVIDENCE_SLOT_COUNT), is_filled, attributes * is_filled, speaker_features * is_filled])
