"""The network that infers the speaker's position from a situation, such as "I am facing the sink", and the heading.

Each mention scores a grid cell by the distance and direction from that cell to the objects that it names. Directions
are circular harmonics, so the heading rotates a mention's coefficients and not the features of every cell.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

from gevlm.models.layers import build_mlp, compute_log_weights
from gevlm.models.pointer.answering.encoders import HIDDEN_SIZE, EncodedObjects, EncodedTexts

_GRID_SIZE = 14  # cells along each side of the room
_HARMONIC_COUNT = 2
_RADIAL_FEATURE_COUNT = 5
_DIRECTION_FEATURE_COUNT = 3  # the center's direction near and far, and the nearest point's direction
_FEATURE_COUNT = _RADIAL_FEATURE_COUNT + 2 * _HARMONIC_COUNT * _DIRECTION_FEATURE_COUNT
_IMPLICIT_MENTION_COUNT = 1  # for an object that the text implies, as "I am washing my hands" does


def compute_cell_centers(half_extent: Float[Tensor, " 2"]) -> Float[Tensor, "cells 2"]:
    steps = (2 * torch.arange(_GRID_SIZE, device=half_extent.device) + 1) / _GRID_SIZE - 1
    return torch.cartesian_prod(steps, steps) * half_extent


class SpeakerLocalizer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.mention_mlp = build_mlp(2 * HIDDEN_SIZE, 2 * HIDDEN_SIZE, HIDDEN_SIZE + _FEATURE_COUNT)
        self.prior_projection = nn.Linear(HIDDEN_SIZE, _RADIAL_FEATURE_COUNT)

    def forward(
        self,
        texts: EncodedTexts,
        headings: Float[Tensor, " situations"],
        objects: EncodedObjects,
        cell_centers: Float[Tensor, "cells 2"],
    ) -> Float[Tensor, "situations cells"]:
        """Return the log-probability of each cell. A heading may be NaN."""
        sentences = texts.sentence_states[:, None]
        mention_states = nn.functional.pad(texts.mention_states, (0, 0, _IMPLICIT_MENTION_COUNT, 0))
        matches = nn.functional.pad(texts.mention_matches, (0, 0, _IMPLICIT_MENTION_COUNT, 0), value=1)
        mention_outputs = self.mention_mlp(torch.cat([mention_states, sentences.expand_as(mention_states)], -1))
        queries, coefficients = mention_outputs.split([HIDDEN_SIZE, _FEATURE_COUNT], -1)
        match_logits = compute_log_weights(matches * objects.scores)
        object_log_probs = (queries @ objects.states.T / HIDDEN_SIZE**0.5 + match_logits).log_softmax(-1)
        features = _compute_cell_features(objects, cell_centers)
        pair_logits = torch.einsum("smf,fic->smic", _rotate_coefficients(3 * coefficients, headings), features)
        mention_scores = (pair_logits + object_log_probs[..., None]).logsumexp(2) * (matches.amax(-1, True) > 0)
        # Where people stand regardless of the text: not inside a table, but possibly on a chair.
        prior_weights = self.prior_projection(objects.states) * objects.scores[:, None]
        prior_logits = torch.einsum("if,fic->c", prior_weights, features[:_RADIAL_FEATURE_COUNT]) / 4
        return (mention_scores.sum(1) + prior_logits).log_softmax(-1)


def _compute_cell_features(
    objects: EncodedObjects, cell_centers: Float[Tensor, "cells 2"]
) -> Float[Tensor, "features objects cells"]:
    """Return the radial features, and then the cosines and the sines in the order of `_rotate_coefficients`."""
    offsets, half_extents = objects.centers.T[..., None] - cell_centers.T[:, None], objects.half_extents.T[..., None]
    nearest_offsets = offsets - offsets.clamp(-half_extents, half_extents)
    distances, gaps = torch.hypot(*offsets), torch.hypot(*nearest_offsets)
    proximity = (-gaps).exp()
    radial_features = [proximity, proximity**3, proximity**10, (-gaps / 3).exp(), (-2 * distances).exp()]
    directions = offsets / (distances + 0.1)
    cos, sin = torch.stack([directions, directions * proximity, nearest_offsets / (gaps + 0.1)], 1)
    return torch.cat([torch.stack(radial_features), cos, cos * cos - sin * sin, sin, 2 * cos * sin])


def _rotate_coefficients(
    coefficients: Float[Tensor, "situations mentions features"], headings: Float[Tensor, " situations"]
) -> Float[Tensor, "situations mentions features"]:
    """Convert `coefficients` from the speaker's frame to the room's. A NaN heading zeroes the directional ones."""
    orders = torch.arange(1, _HARMONIC_COUNT + 1, device=headings.device).repeat_interleave(_DIRECTION_FEATURE_COUNT)
    angles = headings[:, None, None] * orders
    cos, sin = angles.cos().nan_to_num(), angles.sin().nan_to_num()
    radial, even, odd = coefficients.split([_RADIAL_FEATURE_COUNT, len(orders), len(orders)], -1)
    return torch.cat([radial, even * cos - odd * sin, even * sin + odd * cos], -1)
