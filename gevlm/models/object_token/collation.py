"""Concatenation of several packs along the token axis. Does not import torch.

A pack's length depends on its number of views, so stacking would pad most packs heavily. Attention stays linear in the
total length, because each block of tokens gathers only its own tokens and their ancestors.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from jaxtyping import Int

from gevlm.models.object_token.inputs import PAD_TOKEN, QUERY_BLOCK_SIZE, ObjectTokenInputs, ObjectTokenTargets
from gevlm.models.packs import TrainingPack

type _Inputs = ObjectTokenInputs[np.ndarray]
type _Targets = ObjectTokenTargets[np.ndarray]

_PAD_TO_MULTIPLE = 32  # of the token count and the key count, so that the kernels see few distinct shapes


def concatenate_packs(packs: Sequence[TrainingPack[_Inputs, _Targets]]) -> TrainingPack[_Inputs, _Targets]:
    """Return a micro-batch whose loss is the sum of those of `packs`."""
    inputs = _concatenate_inputs([pack.inputs for pack in packs])
    token_count = _round_up(len(inputs.token_ids) + 1)  # `_list_block_keys` needs one padding token
    # A padding token is a tree of its own, so it attends only to itself.
    subtree_ends = np.concatenate([inputs.subtree_ends, np.arange(len(inputs.token_ids), token_count) + 1])
    inputs = replace(
        inputs,
        token_ids=_pad(inputs.token_ids, token_count, PAD_TOKEN),
        positions=_pad(inputs.positions, token_count),
        subtree_ends=subtree_ends,
        object_token_indices=_pad(inputs.object_token_indices, token_count),
        key_indices=_list_block_keys(subtree_ends),
    )
    return TrainingPack(inputs=inputs, targets=_concatenate_targets([pack.targets for pack in packs]))


def concatenate_prefixes(records: Sequence[_Inputs]) -> _Inputs:
    """Concatenate the preamble and the object list of each of `records`, which must each have a single view."""
    prefixes = [
        replace(
            record,
            token_ids=record.token_ids[: record.prefix_length],
            positions=record.positions[: record.prefix_length],
            subtree_ends=np.full(record.prefix_length, record.prefix_length),
            object_token_indices=record.object_token_indices[: record.prefix_length],
            output_indices=np.array([record.prefix_length - 1]),
        )
        for record in records
    ]
    return _concatenate_inputs(prefixes)


def _concatenate_inputs(records: Sequence[_Inputs]) -> _Inputs:
    """Join single-scene `records` into a forest, and pad the scenes to the same number of objects."""
    object_count = max(record.view_centers.shape[1] for record in records)
    token_offsets = np.cumsum([0, *(len(record.token_ids) for record in records[:-1])])
    view_counts = [len(record.view_centers) for record in records]
    label_length = max(record.label_token_ids.shape[-1] for record in records)
    subtree_ends, output_indices, object_token_indices = [], [], []
    for record, token_offset, view_offset in zip(
        records, token_offsets, np.cumsum([0, *view_counts[:-1]]), strict=True
    ):
        subtree_ends.append(record.subtree_ends + token_offset)
        output_indices.append(record.output_indices + token_offset)
        view_indices, object_indices = np.divmod(record.object_token_indices, record.view_centers.shape[1])
        object_token_indices.append((view_offset + view_indices) * object_count + object_indices)
    label_token_ids = [_pad(record.label_token_ids, label_length, -1, axis=2) for record in records]
    return ObjectTokenInputs(
        token_ids=np.concatenate([record.token_ids for record in records]),
        positions=np.concatenate([record.positions for record in records]),
        subtree_ends=np.concatenate(subtree_ends),
        object_token_indices=np.concatenate(object_token_indices),
        view_centers=_concatenate_objects([record.view_centers for record in records], object_count),
        view_scene_indices=np.repeat(np.arange(len(records)), view_counts),
        object_features=_concatenate_objects([record.object_features for record in records], object_count),
        label_token_ids=_concatenate_objects(label_token_ids, object_count, -1),
        output_indices=np.concatenate(output_indices),
        object_mask=np.array([np.arange(object_count) < record.view_centers.shape[1] for record in records]),
    )


def _concatenate_targets(records: Sequence[_Targets]) -> _Targets:
    sample_offsets = np.cumsum([0, *(record.query_count for record in records[:-1])])
    sample_indices = [record.sample_indices + offset for record, offset in zip(records, sample_offsets, strict=True)]
    object_count = max(record.distances.shape[1] for record in records)
    return ObjectTokenTargets(
        token_ids=np.concatenate([record.token_ids for record in records]),
        sample_indices=np.concatenate(sample_indices),
        distances=_concatenate_objects([record.distances for record in records], object_count, np.inf),
        task_indices=np.concatenate([record.task_indices for record in records]),
        chance_accuracies=np.concatenate([record.chance_accuracies for record in records]),
    )


def _list_block_keys(subtree_ends: Int[np.ndarray, " tokens"]) -> Int[np.ndarray, "blocks block_keys"]:
    """Return each block's ancestors and its own tokens, padded with the last token, which must be padding.

    In depth-first order, a token's ancestors that precede its block are also ancestors of the block's first token.
    """
    token_count = len(subtree_ends)
    block_keys = [
        np.flatnonzero(subtree_ends[: start + QUERY_BLOCK_SIZE] > start)
        for start in range(0, token_count, QUERY_BLOCK_SIZE)
    ]
    key_count = _round_up(max(map(len, block_keys)))
    return np.array([_pad(indices, key_count, token_count - 1) for indices in block_keys])


def _round_up(size: int) -> int:
    return size + -size % _PAD_TO_MULTIPLE


def _concatenate_objects(arrays: Sequence[np.ndarray], object_count: int, pad_value: float = 0) -> np.ndarray:
    """Concatenate `arrays` after padding their second axis to `object_count`."""
    return np.concatenate([_pad(array, object_count, pad_value, axis=1) for array in arrays])


def _pad(array: np.ndarray, size: int, pad_value: float = 0, axis: int = 0) -> np.ndarray:
    padding_shape = (*array.shape[:axis], size - array.shape[axis], *array.shape[axis + 1 :])
    return np.concatenate([array, np.full(padding_shape, pad_value, array.dtype)], axis)
