"""Parameter-free geometric features of objects and object pairs, both view-invariant and per view.

A pair tensor ends in two object axes, and its entry `[i, j]` describes i relative to j. Only in `orderings` and
`neighbor_weights` does it describe j relative to i. Feature axes come first, because CPU kernels do not vectorize over
a short last axis. Saved weights depend on the order and scaling of the features, so both are part of the model format.
"""

from dataclasses import dataclass

import torch
from jaxtyping import Float
from torch import Tensor

from gevlm.models.object_attributes import ATTRIBUTE_NAMES
from gevlm.models.pointer.inputs import SceneInputs

INVARIANT_PAIR_FEATURE_COUNT = 14
VIEW_PAIR_FEATURE_COUNT = 10
VIEW_OBJECT_FEATURE_COUNT = 15
DIRECTION_COUNT = 4  # right, ahead, left, behind
# An ordering is a soft pairwise comparison, whose weighted sum over the other objects is a rank. Channels 0-3: the
# other object is right, ahead, left, behind. 4-7: `neighbor_weights`. 8-15: `PairGeometry.orderings`.
ORDERING_COUNT = 16
_BRIGHTNESS_COLUMN = ATTRIBUTE_NAMES.index("brightness")


@dataclass(frozen=True, kw_only=True)
class PairGeometry:
    """View-invariant features of each object pair."""

    features: Float[Tensor, "invariant_pair_features objects objects"]
    horizontal_distances: Float[Tensor, "objects objects"]  # between centers, in meters
    proximity: Float[Tensor, "objects objects"]  # 1 where the boxes touch, decaying with the gap; 0 on the diagonal
    # Soft indicators that the other object is higher, larger, brighter and taller, followed by their opposites.
    orderings: Float[Tensor, "8 objects objects"]


@dataclass(frozen=True, kw_only=True)
class ViewGeometry:
    """Features of each object and object pair in the frame of each view."""

    camera_from_room: Float[Tensor, "views 3 3"]
    object_features: Float[Tensor, "views objects view_object_features"]
    pair_features: Float[Tensor, "view_pair_features views objects objects"]
    pair_directions: Float[Tensor, "2 views objects objects"]  # right and ahead; about unit length
    neighbor_weights: Float[Tensor, "directions views objects objects"]  # adjacency of the other in each direction
    orderings: Float[Tensor, "views orderings objects objects"]


def compute_pair_geometry(scene: SceneInputs[Tensor]) -> PairGeometry:
    horizontal_extents = compute_horizontal_extents(scene.sizes, scene.yaws)
    centers = scene.centers.T.contiguous()
    extents = torch.cat([horizontal_extents.T, scene.sizes.T[2:]]).clamp(min=0.02)
    offsets = _subtract_pairs(centers)
    object_extents, other_extents = extents[:, :, None], extents[:, None]
    signed_axis_gaps = offsets.abs() - (object_extents + other_extents) / 2
    overlaps = torch.minimum((-signed_axis_gaps).clamp(min=0), torch.minimum(object_extents, other_extents))
    footprint_coverage = (overlaps[:2] / object_extents[:2]).prod(0)
    axis_gaps = signed_axis_gaps.clamp(min=0)
    gaps, distances, vertical_offsets = _compute_norm(axis_gaps), _compute_norm(offsets), offsets[2]
    bottoms, tops = centers[2] - extents[2] / 2, centers[2] + extents[2] / 2
    log_volumes, brightness = (extents + 0.05).log().sum(0), scene.attributes[:, _BRIGHTNESS_COLUMN]
    features = [
        distances.clamp(max=15) / 3,
        (distances + 0.2).log(),
        (gaps + 0.2).log(),
        (-2 * gaps).exp(),
        (-8 * gaps).exp(),
        (-6 * _compute_norm(axis_gaps[:2])).exp(),
        (2 * vertical_offsets).tanh(),
        vertical_offsets / (distances + 0.05),
        (4 * (bottoms[:, None] - tops)).tanh(),
        (4 * (bottoms - tops[:, None])).tanh(),
        footprint_coverage,
        footprint_coverage.T,
        (_subtract_pairs(log_volumes) / 2).tanh(),
        _subtract_pairs(brightness).tanh(),
    ]

    off_diagonal = 1 - torch.eye(len(gaps), device=centers.device)
    if scene.object_mask is not None:  # a padding object is no object's neighbor
        off_diagonal = off_diagonal * scene.object_mask
    sort_keys = torch.stack([centers[2] * 12, log_volumes * 5, brightness * 6, extents[2].log() * 10])
    key_differences = _subtract_pairs(-sort_keys)
    return PairGeometry(
        features=torch.stack(features),
        horizontal_distances=_compute_norm(offsets[:2]),
        proximity=(-2 * gaps).exp() * off_diagonal,
        orderings=(torch.cat([key_differences, -key_differences]) - 2).sigmoid() * off_diagonal,
    )


def compute_view_geometry(
    scene: SceneInputs[Tensor], pairs: PairGeometry, headings: Float[Tensor, " views"]
) -> ViewGeometry:
    """Compute the features for a level camera at each of `headings`. Results order axes as (right, ahead)."""
    cos, sin, zero = headings.cos(), headings.sin(), torch.zeros_like(headings)
    camera_from_room = torch.stack([sin, -cos, zero, zero, zero, zero - 1, cos, sin, zero], -1).view(-1, 3, 3)
    view_axes = camera_from_room[:, ::2, :2]
    positions = (scene.centers[:, None, :2] * view_axes[:, None]).sum(-1)
    half_sizes = compute_horizontal_extents(scene.sizes, scene.yaws - headings[:, None]).flip(-1) / 2 + 0.02
    room_half_size = (view_axes.abs() * scene.half_extent).sum(-1)[:, None]
    wall_gaps = torch.cat([room_half_size - positions - half_sizes, room_half_size + positions - half_sizes], -1)
    wall_gaps = wall_gaps.clamp(0, 12)
    object_features = [
        (positions / room_half_size).clamp(-2, 2),
        positions.tanh(),
        (-2.5 * wall_gaps).exp(),
        wall_gaps.log1p(),
        half_sizes.log() / 2,
        (half_sizes[..., :1] / half_sizes[..., 1:]).log().tanh(),
    ]

    positions, half_sizes = positions.movedim(-1, 0).contiguous(), half_sizes.movedim(-1, 0).contiguous()
    offsets, other_half_sizes = _subtract_pairs(positions), half_sizes[:, :, None]
    directions = offsets / (pairs.horizontal_distances + 0.05)
    axis_gaps = offsets.abs() - half_sizes[..., None] - other_half_sizes
    pair_features = [
        directions,
        (offsets / 2).clamp(-3, 3),
        (3 * offsets).tanh(),
        (offsets / other_half_sizes).clamp(-2, 2) / 2,
        (3 * axis_gaps).tanh(),
    ]

    neighbor_weights = torch.cat([-directions, directions]).clamp(min=0).square() * pairs.proximity
    off_diagonal = 1 - torch.eye(positions.shape[-1], device=positions.device)
    position_orderings = (torch.cat([-offsets, offsets]) * 14 - 3).sigmoid() * off_diagonal
    orderings = [position_orderings, neighbor_weights, pairs.orderings[:, None].expand(-1, len(headings), -1, -1)]
    return ViewGeometry(
        camera_from_room=camera_from_room,
        object_features=torch.cat(object_features, -1),
        pair_features=torch.cat(pair_features),
        pair_directions=directions,
        neighbor_weights=neighbor_weights,
        orderings=torch.cat([ordering.transpose(0, 1) for ordering in orderings], 1),
    )


def compute_horizontal_extents(
    sizes: Float[Tensor, "objects 3"], yaws: Float[Tensor, "*views objects"]
) -> Float[Tensor, "*views objects 2"]:
    """Return the x and y sizes of the axis-aligned bounding boxes, as `geometry.boxes.compute_aligned_sizes` does."""
    cos, sin = yaws.cos().abs()[..., None], yaws.sin().abs()[..., None]
    return cos * sizes[:, :2] + sin * sizes[:, :2].flip(-1)


def _subtract_pairs(values: Float[Tensor, "*batch objects"]) -> Float[Tensor, "*batch objects objects"]:
    """Return each object's value minus each other object's."""
    return values[..., None] - values[..., None, :]


def _compute_norm(vectors: Float[Tensor, "axes objects objects"]) -> Float[Tensor, "objects objects"]:
    """Equal to `vectors.norm(dim=0)`, whose CPU kernel is not vectorized."""
    return vectors.square().sum(0).sqrt()
