"""Padding of several packs to one bucketed shape, and stacking along a leading axis. Loads no torch.

Each axis has a minimum size that few packs exceed, so that a run has few distinct shapes to allocate and compile for.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gevlm.data.evidence import EVIDENCE_SLOT_COUNT, SUMMARY_FEATURE_COUNT
from gevlm.models.object_attributes import ATTRIBUTE_COUNT
from gevlm.models.packs import TensorContainer, TrainingPack
from gevlm.models.pointer.answer_vocabulary import NAME_FORM_COUNT
from gevlm.models.pointer.answering.sampler import QUESTIONS_PER_PACK, SITUATIONS_PER_PACK
from gevlm.models.pointer.config import PointerConfig
from gevlm.models.pointer.dataset import PointerPack
from gevlm.models.pointer.inputs import (
    EVIDENCE_FEATURE_COUNT,
    LANDMARK_SLOT_COUNT,
    PAD_INDEX,
    PAD_TOKEN,
    ROOM_VIEW_COUNT,
    GenerationInputs,
    LabelInputs,
    PointerInputs,
    PointerTargets,
    QueryInputs,
    SceneInputs,
)
from gevlm.models.pointer.question_inputs import (
    MAX_NAMED_ANSWERS,
    MAX_WORDS,
    MENTION_COUNT,
    TOKENS_PER_WORD,
    AnswerTargets,
    PosedTextInputs,
    QuestionBatch,
)
from gevlm.models.spec import PaddedPackSize

# These two axes dominate the cost, so they are rounded up to these multiples.
# Every other axis doubles from its minimum.
_OBJECT_MULTIPLE = 32
_QUERY_TOKEN_MULTIPLE = 128
_MIN_OBJECTS = 64
# A micro-batch of at least this many packs is padded to at least `_MIN_OBJECTS + _OBJECT_MULTIPLE` objects. With
# ScanNet, most such micro-batches need that size, so this avoids compiling for a rare smaller shape.
_LARGE_MICRO_BATCH_PACKS = 16
_MIN_LABELS, _MIN_NAMES, _MIN_ALIASES, _MIN_NAME_TOKENS, _MIN_LABELS_PER_OBJECT = 96, 512, 16, 8, 12
# The minimum sizes of the text axes, per `_QUERY_TOKEN_MULTIPLE` query tokens.
_MIN_QUERIES, _MIN_HEADINGS, _MIN_PROMPTS, _MIN_GENERATION_TOKENS, _MIN_ANSWER_TOKENS = 20, 6, 2, 56, 28
_MIN_DISTINCT_WORDS = 256
_ESTIMATED_OBJECTS = 128  # the bucket of the largest ScanNet training scenes

_EMPTY_GENERATION: GenerationInputs[np.ndarray] = GenerationInputs(
    tokens=np.zeros(0, int),
    lengths=np.zeros(0, int),
    output_indices=np.zeros(0, int),
    label_tokens=np.zeros((0, EVIDENCE_SLOT_COUNT, 0), int),
    slot_features=np.zeros((0, EVIDENCE_SLOT_COUNT, EVIDENCE_FEATURE_COUNT), np.float32),
    summary_features=np.zeros((0, SUMMARY_FEATURE_COUNT), np.float32),
)


def stack_packs(packs: Sequence[PointerPack], feature_dim: int) -> PointerPack:
    """Return a micro-batch whose loss is the sum of those of `packs`. `feature_dim` is 0 without point features."""
    inputs = stack_inputs([pack.inputs for pack in packs], feature_dim)
    query_count, object_count = inputs.queries.lengths.shape[1], inputs.scene.centers.shape[1]
    return TrainingPack(
        inputs=inputs, targets=_stack_targets([pack.targets for pack in packs], query_count, object_count)
    )


def stack_inputs(inputs: Sequence[PointerInputs[np.ndarray]], feature_dim: int) -> PointerInputs[np.ndarray]:
    """Pad and stack `inputs`. Positions are present even if no record has them, so that they add no distinct shapes."""
    token_block_count = math.ceil(max(len(record.queries.tokens) for record in inputs) / _QUERY_TOKEN_MULTIPLE)
    generation = None
    if any(record.generation for record in inputs):
        generation = _stack_generation_inputs(
            [record.generation or _EMPTY_GENERATION for record in inputs], token_block_count
        )
    scene = _stack_scenes([record.scene for record in inputs], feature_dim)
    return PointerInputs(
        scene=scene,
        queries=_stack_queries([record.queries for record in inputs], token_block_count),
        generation=generation,
        question_batch=_stack_question_batches([record.question_batch for record in inputs], scene),
    )


def estimate_padded_pack_size(config: PointerConfig, pack_tokens: int) -> PaddedPackSize:
    """Estimate a pack's size in a large bucket. The readout's tensors are float32, and most are per object pair."""
    token_block_count = math.ceil(pack_tokens / _QUERY_TOKEN_MULTIPLE)
    view_count = ROOM_VIEW_COUNT + _MIN_HEADINGS * token_block_count
    # Elements per object pair in the backward pass. Per view: 4 tensors of `pair_hidden_size` channels, and about 40
    # geometric channels. Per query, room view and landmark slot: 5 scalars.
    view_elements = view_count * (4 * config.pair_hidden_size + 40)
    landmark_elements = 5 * _MIN_QUERIES * token_block_count * ROOM_VIEW_COUNT * LANDMARK_SLOT_COUNT
    return PaddedPackSize(
        token_count=1 + _ESTIMATED_OBJECTS + (_QUERY_TOKEN_MULTIPLE + _MIN_GENERATION_TOKENS) * token_block_count,
        readout_bytes=4 * (view_elements + landmark_elements) * _ESTIMATED_OBJECTS**2,
        answer_token_count=_MIN_ANSWER_TOKENS * token_block_count,
    )


def _stack_scenes(scenes: Sequence[SceneInputs[np.ndarray]], feature_dim: int) -> SceneInputs[np.ndarray]:
    object_counts = np.array([len(scene.centers) for scene in scenes])
    min_objects = _MIN_OBJECTS + (_OBJECT_MULTIPLE if len(scenes) >= _LARGE_MICRO_BATCH_PACKS else 0)
    objects = max(min_objects, math.ceil(object_counts.max() / _OBJECT_MULTIPLE) * _OBJECT_MULTIPLE)
    labels = [scene.labels for scene in scenes]
    name_indices = stack_field(labels, "name_indices", (_MIN_LABELS, _MIN_ALIASES), PAD_INDEX)
    point_features = None
    if feature_dim:
        point_features = np.full((len(scenes), objects, feature_dim), np.nan, np.float32)
        for padded_features, scene in zip(point_features, scenes, strict=True):
            if scene.point_features is not None:
                padded_features[: len(scene.centers)] = scene.point_features
    return SceneInputs(
        labels=LabelInputs(
            name_tokens=stack_field(labels, "name_tokens", (_MIN_NAMES, _MIN_NAME_TOKENS), PAD_TOKEN),
            # A padding alias repeats the canonical name, and a padding label's aliases are all row 0.
            name_indices=np.where(name_indices == PAD_INDEX, name_indices[..., :1].clip(min=0), name_indices),
        ),
        label_scores=stack_field(scenes, "label_scores", (objects, _MIN_LABELS)),
        label_indices=stack_field(scenes, "label_indices", (objects, _MIN_LABELS_PER_OBJECT), PAD_INDEX),
        attributes=stack_field(scenes, "attributes", (objects, ATTRIBUTE_COUNT)),
        centers=stack_field(scenes, "centers", (objects, 3)),
        sizes=stack_field(scenes, "sizes", (objects, 3)),
        yaws=stack_field(scenes, "yaws", (objects,)),
        half_extent=stack_field(scenes, "half_extent", (2,)),
        point_features=point_features,
        object_mask=np.arange(objects) < object_counts[:, None],
    )


def _stack_queries(records: Sequence[QueryInputs[np.ndarray]], token_block_count: int) -> QueryInputs[np.ndarray]:
    no_positions = np.zeros((0, 2), np.float32)
    records = [replace(record, positions=no_positions) if record.positions is None else record for record in records]
    lengths = stack_field(records, "lengths", (_MIN_QUERIES * token_block_count,))
    return QueryInputs(
        tokens=stack_field(records, "tokens", (_QUERY_TOKEN_MULTIPLE * token_block_count,)),
        lengths=lengths,
        headings=stack_field(records, "headings", (lengths.shape[1],), np.nan),
        heading_indices=stack_field(records, "heading_indices", (_MIN_HEADINGS * token_block_count,)),
        positions=stack_field(records, "positions", (lengths.shape[1], 2), np.nan),
    )


def _stack_generation_inputs(
    records: Sequence[GenerationInputs[np.ndarray]], token_block_count: int
) -> GenerationInputs[np.ndarray]:
    prompts = _MIN_PROMPTS * token_block_count
    return GenerationInputs(
        tokens=stack_field(records, "tokens", (_MIN_GENERATION_TOKENS * token_block_count,)),
        lengths=stack_field(records, "lengths", (prompts,)),
        output_indices=stack_field(records, "output_indices", (_MIN_ANSWER_TOKENS * token_block_count,), PAD_INDEX),
        label_tokens=stack_field(records, "label_tokens", (prompts, EVIDENCE_SLOT_COUNT, _MIN_NAME_TOKENS), PAD_TOKEN),
        slot_features=stack_field(records, "slot_features", (prompts, EVIDENCE_SLOT_COUNT, EVIDENCE_FEATURE_COUNT)),
        summary_features=stack_field(records, "summary_features", (prompts, SUMMARY_FEATURE_COUNT)),
    )


def _stack_question_batches(
    batches: Sequence[QuestionBatch[np.ndarray] | None], scene: SceneInputs[np.ndarray]
) -> QuestionBatch[np.ndarray] | None:
    """`scene` is the stacked scenes."""
    if (template := next(filter(None, batches), None)) is None:
        return None
    records = [batch or _remove_rows(template) for batch in batches]
    answers, (object_count, label_count) = [record.answers for record in records], scene.label_scores.shape[1:]
    named_shape = (QUESTIONS_PER_PACK, MAX_NAMED_ANSWERS)
    return QuestionBatch(
        questions=_stack_posed_texts([record.questions for record in records], QUESTIONS_PER_PACK, label_count),
        situations=_stack_posed_texts([record.situations for record in records], SITUATIONS_PER_PACK, label_count),
        answers=AnswerTargets(
            literal_indices=stack_field(answers, "literal_indices", (QUESTIONS_PER_PACK,), PAD_INDEX),
            label_indices=stack_field(answers, "label_indices", named_shape, PAD_INDEX),
            prefix_indices=stack_field(answers, "prefix_indices", named_shape, PAD_INDEX),
            form_mask=stack_field(answers, "form_mask", (*named_shape, NAME_FORM_COUNT)),
            focus_mask=stack_field(answers, "focus_mask", (QUESTIONS_PER_PACK, object_count)),
        ),
    )


def _remove_rows[T: TensorContainer](record: T) -> T:
    fields = vars(record).items()
    return replace(
        record, **{name: value[:0] if isinstance(value, np.ndarray) else _remove_rows(value) for name, value in fields}
    )


def _stack_posed_texts(
    records: Sequence[PosedTextInputs[np.ndarray]], texts: int, labels: int
) -> PosedTextInputs[np.ndarray]:
    return PosedTextInputs(
        word_tokens=stack_field(records, "word_tokens", (_MIN_DISTINCT_WORDS, TOKENS_PER_WORD), PAD_TOKEN),
        word_indices=stack_field(records, "word_indices", (texts, MAX_WORDS), PAD_INDEX),
        is_mention_word=stack_field(records, "is_mention_word", (texts, MAX_WORDS)),
        mention_word_indices=stack_field(records, "mention_word_indices", (texts, MENTION_COUNT), PAD_INDEX),
        mention_matches=stack_field(records, "mention_matches", (texts, MENTION_COUNT, labels)),
        headings=stack_field(records, "headings", (texts,), np.nan),
        positions=stack_field(records, "positions", (texts, 2), np.nan),
    )


def _stack_targets(
    records: Sequence[PointerTargets[np.ndarray]], queries: int, objects: int
) -> PointerTargets[np.ndarray]:
    """Pad with queries that have no target and no landmark, and that accept every view."""
    return PointerTargets(
        target_indices=stack_field(records, "target_indices", (queries,)),
        cardinalities=stack_field(records, "cardinalities", (queries,), PAD_INDEX),
        target_mask=stack_field(records, "target_mask", (queries, objects)),
        has_all_targets=stack_field(records, "has_all_targets", (queries,)),
        landmark_mask=stack_field(records, "landmark_mask", (queries, LANDMARK_SLOT_COUNT, objects)),
        has_all_landmarks=stack_field(records, "has_all_landmarks", (queries,)),
        view_mask=stack_field(records, "view_mask", (queries, ROOM_VIEW_COUNT), True),
    )


def stack_field(
    records: Sequence[Any], name: str, min_shape: tuple[int, ...] | None = None, pad_value: float = 0
) -> np.ndarray:
    """Pad and stack the arrays in the field `name`.

    Each axis of `min_shape` is doubled until every array fits. Without `min_shape`, it is the smallest that fits.
    """
    arrays = [getattr(record, name) for record in records]
    required_shape = np.max([array.shape for array in arrays], 0)
    shape = np.array(min_shape or required_shape)
    while (is_too_small := shape < required_shape).any():
        shape[is_too_small] *= 2
    stacked = np.full((len(arrays), *shape), pad_value, arrays[0].dtype)
    for padded, array in zip(stacked, arrays, strict=True):
        padded[tuple(map(slice, array.shape))] = array
    return stacked
