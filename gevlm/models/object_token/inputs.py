"""Building the object-token model's inputs and targets. Does not import torch.

A pack is a prefix tree of token segments: the preamble, the object list for each view, the instruction for each task,
and each sample's text and answer. Every root-to-leaf path is the causal sequence that the paper uses for that sample.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from gevlm.data.scene import Scene
from gevlm.errors import InputError, Option
from gevlm.models.object_attributes import ATTRIBUTE_COUNT, compute_object_attributes
from gevlm.models.object_token.config import ObjectTokenConfig
from gevlm.models.object_token.prompts import Prompt, PromptParts
from gevlm.models.object_token.relative_attributes import ATTRIBUTE_MARGINS, compute_relative_attributes
from gevlm.models.packs import TensorContainer, TrainingPack
from gevlm.models.tokenizer import TextTokenizer, pad_token_ids
from gevlm.models.training_tasks import TRAINING_TASKS, TrainingTask
from gevlm.text.labels import STRUCTURAL_LABELS, normalize_label

ID_TOKEN_OFFSET = 1 << 24  # the id token of object i is ID_TOKEN_OFFSET + i, whatever the vocabulary size
BOS_PLACEHOLDER, EOS_PLACEHOLDER, OBJECT_PLACEHOLDER = -1, -2, -3  # token ids that the model substitutes
PAD_TOKEN = -4
QUERY_BLOCK_SIZE = 128
EXCLUDED_LABELS = STRUCTURAL_LABELS | {"object", "item"}


@dataclass(frozen=True, kw_only=True)
class PromptSample:
    prompt: Prompt
    task: TrainingTask = "ground"  # used only in training
    answer: PromptParts | None = None  # None at inference
    has_eos: bool = True  # False trains only the tokens of `answer`
    camera_rotation: Float[np.ndarray, "3 3"] | None = None  # camera from world
    camera_position: Float[np.ndarray, " 3"] | None = None  # used only with `coordinates="camera"`


@dataclass(frozen=True, kw_only=True)
class ObjectTokenInputs[ArrayT](TensorContainer):
    """The prefix tree of one scene with its samples, or several trees after `concatenate_packs`.

    Attributes:
        token_ids: Vocabulary ids, id tokens and placeholders, in depth-first order.
        positions: Position ids: each token's index in its root-to-leaf sequence.
        subtree_ends: The index after each token's last descendant. The tokens from it up to there attend to it.
        object_token_indices: `view_index * object_count + object_index` at each `OBJECT_PLACEHOLDER`, and otherwise 0.
        view_centers: The input of VCPE: centers rotated to each view, and normalized.
        view_scene_indices: The scene of each view.
        object_features: Point features if the model takes them, otherwise object attributes.
        label_token_ids: Each object's label, padded with -1.
        output_indices: The tokens at which the next token is predicted, ordered by sample.
        object_mask: False for padding objects. None until `collation.py` concatenates packs.
        key_indices: The tokens that each block of `QUERY_BLOCK_SIZE` tokens may attend to; None for all tokens.
        prefix_length: The length of the preamble plus one object list; 0 after concatenation.
    """

    token_ids: Int[ArrayT, " tokens"]
    positions: Int[ArrayT, " tokens"]
    subtree_ends: Int[ArrayT, " tokens"]
    object_token_indices: Int[ArrayT, " tokens"]
    view_centers: Float[ArrayT, "views objects 3"]
    view_scene_indices: Int[ArrayT, " views"]
    object_features: Float[ArrayT, "scenes objects features"]
    label_token_ids: Int[ArrayT, "scenes objects label_tokens"]
    output_indices: Int[ArrayT, " outputs"]
    object_mask: Bool[ArrayT, "scenes objects"] | None = None
    key_indices: Int[ArrayT, "blocks block_keys"] | None = None
    prefix_length: int = 0


@dataclass(frozen=True, kw_only=True)
class ObjectTokenTargets[ArrayT](TensorContainer):
    """The labels for `ObjectTokenInputs.output_indices`.

    Attributes:
        token_ids: The next token at each output.
        sample_indices: The sample that each output belongs to.
        distances: Where the next token is an id token, each object's distance from that object, divided by the scene's
            largest distance. Infinite for padding objects, and for those that a subscene omits.
        task_indices: At a sample's first output, the index of its task in `TRAINING_TASKS`; otherwise -1.
        chance_accuracies: At a sample's first output, the probability of guessing that token; otherwise 0.
    """

    token_ids: Int[ArrayT, " outputs"]
    sample_indices: Int[ArrayT, " outputs"]
    distances: Float[ArrayT, "outputs objects"]
    task_indices: Int[ArrayT, " outputs"]
    chance_accuracies: Float[ArrayT, " outputs"]

    @property
    def query_count(self: ObjectTokenTargets[Any]) -> int:
        return int(self.sample_indices[-1]) + 1

    @property
    def loss_normalizer(self: ObjectTokenTargets[Any]) -> int:
        """The number of answer tokens, since the loss is a mean over them."""
        return len(self.token_ids)


class _PrefixTree:
    """Token segments, which must be added in depth-first order."""

    def __init__(self) -> None:
        self.token_ids: list[int] = []
        self.positions: list[int] = []
        self._paths: list[list[int]] = []  # from the root to each segment
        self._lengths: list[int] = []
        self._subtree_ends: list[int] = []

    def add_segment(self, parent_id: int | None, token_ids: list[int]) -> int:
        """Append a child of the segment `parent_id`, or the root if that is None, and return its id."""
        segment_id = len(self._paths)
        ancestor_ids = [] if parent_id is None else self._paths[parent_id]
        start = sum(self._lengths[ancestor_id] for ancestor_id in ancestor_ids)
        self.token_ids += token_ids
        self.positions += range(start, start + len(token_ids))
        self._paths.append([*ancestor_ids, segment_id])
        self._lengths.append(len(token_ids))
        self._subtree_ends.append(len(self.token_ids))
        for ancestor_id in ancestor_ids:
            self._subtree_ends[ancestor_id] = len(self.token_ids)
        return segment_id

    def build_subtree_ends(self) -> Int[np.ndarray, " tokens"]:
        return np.repeat(self._subtree_ends, self._lengths)


def validate_scene(scene: Scene, config: ObjectTokenConfig) -> None:
    """Raise `InputError` if `scene` has too many objects, or lacks the point features that `config` requires."""
    if len(scene) > config.object_tokens:
        raise InputError(
            f"{scene.name} has {len(scene)} objects, and the model accepts at most {config.object_tokens}",
            hint=["keep fewer objects, or train with a larger ", Option("object_tokens")],
        )
    if config.feature_kind and scene.features is None:
        raise InputError(
            f"the model needs {config.feature_kind} features, and {scene.name} has none",
            hint="use a store to which `gevlm features` or `gevlm import chat-scene` has added them",
        )


def select_prompt_objects(scene: Scene, config: ObjectTokenConfig) -> Int[np.ndarray, " prompt_objects"]:
    """Return the indices of the objects that the prompt lists: all but `EXCLUDED_LABELS` and NaN features."""
    is_listed = np.array([normalize_label(label) not in EXCLUDED_LABELS for label in scene.labels])
    if config.feature_kind and scene.features:
        is_listed &= np.isfinite(scene.features.values).all(1)
    return np.flatnonzero(is_listed)


def count_object_features(config: ObjectTokenConfig) -> int:
    """Return the width of `ObjectTokenInputs.object_features`."""
    if config.feature_kind:
        return config.feature_dim
    return ATTRIBUTE_COUNT + len(ATTRIBUTE_MARGINS) * config.relative_attributes


def compute_view_key(sample: PromptSample, config: ObjectTokenConfig) -> bytes:
    """Return a key that is equal for samples of one scene that can share a prefix."""
    return _get_rotation_and_position(sample, config).tobytes()


def encode_prompt_parts(parts: PromptParts, tokenizer: TextTokenizer) -> list[int]:
    token_ids = []
    for part in parts:
        token_ids += tokenizer.encode_cased(part) if isinstance(part, str) else [ID_TOKEN_OFFSET + part]
    return token_ids


def build_object_token_pack(
    scene: Scene,
    samples: Sequence[PromptSample],
    config: ObjectTokenConfig,
    tokenizer: TextTokenizer,
    object_order: Int[np.ndarray, " prompt_objects"] | None = None,
) -> TrainingPack[ObjectTokenInputs[np.ndarray], ObjectTokenTargets[np.ndarray]]:
    """Pack `samples` of one scene. `object_order` lists some or all of `select_prompt_objects`, the default."""
    prompt_indices = select_prompt_objects(scene, config)
    object_indices = prompt_indices if object_order is None else object_order
    entries = [(ID_TOKEN_OFFSET + index, OBJECT_PLACEHOLDER) for index in object_indices.tolist()]
    object_list = [token_id for entry in entries for token_id in (entry[::-1] if config.id_follows_object else entry)]
    object_list += tokenizer.encode_cased(config.prompt_frame.after_objects)
    preamble = [BOS_PLACEHOLDER, *tokenizer.encode_cased(config.prompt_frame.preamble)]
    tree = _PrefixTree()
    root = tree.add_segment(None, preamble)
    view_poses: list[np.ndarray] = []
    view_segments: dict[bytes, int] = {}
    instruction_segments: dict[tuple[bytes, str], int] = {}
    output_indices = [range(0)] * len(samples)
    target_token_ids: list[list[int]] = [[]] * len(samples)

    # Sorting by view and instruction gives the depth-first order.
    keys = [(compute_view_key(sample, config), sample.prompt.instruction) for sample in samples]
    for sample_index in sorted(range(len(samples)), key=keys.__getitem__):
        sample, key = samples[sample_index], keys[sample_index]
        view_key, instruction = key
        if view_key not in view_segments:
            view_segments[view_key] = tree.add_segment(root, object_list)
            view_poses.append(_get_rotation_and_position(sample, config))
        if key not in instruction_segments:
            instruction_segments[key] = tree.add_segment(view_segments[view_key], tokenizer.encode_cased(instruction))
        prompt_ids = encode_prompt_parts(config.prompt_frame.append_answer_cue(sample.prompt.parts), tokenizer)
        answer_ids = encode_prompt_parts(sample.answer or (), tokenizer) + [EOS_PLACEHOLDER] * sample.has_eos
        tree.add_segment(instruction_segments[key], prompt_ids + answer_ids[:-1])
        output_indices[sample_index] = range(len(tree.token_ids) - len(answer_ids), len(tree.token_ids))
        target_token_ids[sample_index] = answer_ids

    labels = list(map(normalize_label, scene.labels))
    view_centers = [
        _normalize_centers(scene.centers, rotation_and_position, prompt_indices) for rotation_and_position in view_poses
    ]
    token_ids, object_token_indices = np.array(tree.token_ids), np.zeros(len(tree.token_ids), int)
    view_offsets = len(scene) * np.arange(len(view_poses))
    object_token_indices[token_ids == OBJECT_PLACEHOLDER] = np.add.outer(view_offsets, object_indices).ravel()
    inputs = ObjectTokenInputs(
        token_ids=token_ids,
        positions=np.array(tree.positions),
        subtree_ends=tree.build_subtree_ends(),
        object_token_indices=object_token_indices,
        view_centers=np.array(view_centers, np.float32),
        view_scene_indices=np.zeros(len(view_poses), int),
        object_features=_get_object_features(scene, labels, config)[None],
        label_token_ids=pad_token_ids([tokenizer.encode(label) for label in labels])[None],
        output_indices=np.concatenate(output_indices),
        prefix_length=len(preamble) + len(object_list),
    )
    tasks, omitted_indices = [sample.task for sample in samples], np.setdiff1d(prompt_indices, object_indices)
    targets = _build_targets(scene, tasks, target_token_ids, len(object_indices), omitted_indices)
    return TrainingPack(inputs=inputs, targets=targets)


def _build_targets(
    scene: Scene,
    tasks: list[TrainingTask],
    answers: list[list[int]],
    listed_count: int,
    omitted_indices: Int[np.ndarray, " omitted"],
) -> ObjectTokenTargets[np.ndarray]:
    token_ids = np.concatenate(answers)
    distances = np.linalg.norm(scene.centers[:, None] - scene.centers, axis=-1)
    distances = (distances / max(distances.max(), 1e-9)).astype(np.float32)
    distances[:, omitted_indices] = np.inf
    sample_indices = np.repeat(np.arange(len(answers)), list(map(len, answers)))
    is_first = np.diff(sample_indices, prepend=-1) > 0
    task_indices = np.array([TRAINING_TASKS.index(task) for task in tasks])[sample_indices]
    # A multi-target answer starts with "Yes" or "No". The chance of guessing any other word is negligible.
    word_chances = np.where(task_indices == TRAINING_TASKS.index("find"), 0.5, 0)
    chance_accuracies = np.where(token_ids >= ID_TOKEN_OFFSET, 1 / max(listed_count, 1), word_chances)
    return ObjectTokenTargets(
        token_ids=token_ids,
        sample_indices=sample_indices,
        distances=distances[(token_ids - ID_TOKEN_OFFSET).clip(min=0)],
        task_indices=np.where(is_first, task_indices, -1),
        chance_accuracies=(is_first * chance_accuracies).astype(np.float32),
    )


def _get_rotation_and_position(sample: PromptSample, config: ObjectTokenConfig) -> Float[np.ndarray, "3 4"]:
    """Return the columns `[camera_from_world | camera position]`, with identity or zero for an unused part."""
    rotation_and_position = np.eye(3, 4)
    if sample.camera_rotation is not None and config.uses_camera_rotation:
        rotation_and_position[:, :3] = sample.camera_rotation
        if config.coordinates == "camera" and sample.camera_position is not None:
            rotation_and_position[:, 3] = sample.camera_position
    return rotation_and_position


def _normalize_centers(
    centers: Float[np.ndarray, "objects 3"],
    rotation_and_position: Float[np.ndarray, "3 4"],
    object_indices: Int[np.ndarray, " prompt_objects"],
) -> Float[np.ndarray, "objects 3"]:
    """Transform `centers` to the camera frame, and min-max normalize each axis over `object_indices`.

    If the camera position is nonzero, only divide by each axis's range: subtracting the minimum would cancel the
    translation.
    """
    rotation, position = rotation_and_position[:, :3], rotation_and_position[:, 3]
    rotated = (centers - position) @ rotation.T
    listed = rotated[object_indices] if len(object_indices) else rotated
    return (rotated - (0 if position.any() else listed.min(0))) / np.ptp(listed, axis=0).clip(min=1e-3)


def _get_object_features(
    scene: Scene, labels: list[str], config: ObjectTokenConfig
) -> Float[np.ndarray, "objects features"]:
    if config.feature_kind and scene.features:
        return np.nan_to_num(scene.features.values)  # NaN rows belong to objects that the prompt omits
    label_counts = Counter(labels)
    attributes = compute_object_attributes(scene, np.array([label_counts[label] for label in labels]))
    if config.relative_attributes:
        return np.hstack([attributes, compute_relative_attributes(scene, labels)])
    return attributes
