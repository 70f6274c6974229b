"""Uni3D features for the objects of one scene."""

from dataclasses import dataclass, replace
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from gevlm.captures.capture import Capture
from gevlm.data.scene import ObjectFeatures, Scene
from gevlm.perception.uni3d.model import FEATURE_SIZE, load_uni3d
from gevlm.readers.mask3d import read_masks

MIN_POINTS_PER_OBJECT = 10
_OBJECT_BATCH_SIZE = 8
_DEFAULT_COLOR = 0.4  # in [0, 1], for points without a color


@dataclass(frozen=True, kw_only=True)
class SceneSource:
    capture: Capture
    mask_listing: Path | None  # Mask3D's list of masks, if the scene's objects are its proposals


class SceneEncoder:
    """A Ray actor's model. If `checkpoint` is None, each node downloads it."""

    def __init__(self, checkpoint: Path | None, size: str) -> None:
        self._feature_kind = f"uni3d-{size}"
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        self._model = load_uni3d(checkpoint, size).to(self._device)

    @torch.inference_mode()
    def __call__(self, source: SceneSource) -> Scene:
        """Return the scene with features, which are NaN for objects with fewer than `MIN_POINTS_PER_OBJECT` points.

        As in Chat-Scene, the input is all of an object's aligned vertices, with z up and no resampling.
        """
        scene, object_points = source.capture.scene, source.capture.load_object_points()
        indices_by_object = object_points.point_indices
        if source.mask_listing:
            masks = read_masks(source.mask_listing, len(object_points.points))
            indices_by_object = [masks[int(object_id)].vertex_indices for object_id in scene.ids]
        positions = object_points.points - object_points.points.mean(0)
        colors = np.nan_to_num(object_points.colors / 255, nan=_DEFAULT_COLOR)
        cloud = torch.tensor(np.hstack([positions, colors]), dtype=torch.float32, device=self._device)

        # A mask can recur with several labels, and is encoded once. Sorting by size minimizes padding.
        indices_by_mask = {
            indices.tobytes(): indices
            for indices in sorted(indices_by_object, key=len)
            if len(indices) >= MIN_POINTS_PER_OBJECT
        }
        features_by_mask: dict[bytes, np.ndarray] = {}
        for mask_keys in batched(indices_by_mask, _OBJECT_BATCH_SIZE, strict=False):
            batch_features = self._model([cloud[indices_by_mask[key]] for key in mask_keys]).cpu().numpy()
            features_by_mask.update(zip(mask_keys, batch_features, strict=True))
        missing_features = np.full(FEATURE_SIZE, np.nan, np.float32)
        features = np.array(
            [features_by_mask.get(indices.tobytes(), missing_features) for indices in indices_by_object]
        )
        return replace(scene, features=ObjectFeatures(self._feature_kind, features))
