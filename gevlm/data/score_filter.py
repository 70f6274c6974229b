"""Removal of low-confidence detections. Detectors list each box under many labels, most with a score near 0."""

from dataclasses import replace

import numpy as np

from gevlm.data.scene import OtherLabels, Scene

MIN_LABEL_SCORE = 0.02


def drop_low_scores(scene: Scene) -> Scene | None:
    """Return `scene` without the boxes and `other_labels` scored below `MIN_LABEL_SCORE`, or None if no box remains.

    A NaN score means unknown, and is kept.
    """
    if scene.other_labels:
        scene = replace(scene, other_labels=tuple(map(_drop_low_labels, scene.other_labels)))
    is_low = scene.scores < MIN_LABEL_SCORE
    if is_low.all():
        return None
    return scene.select_objects(np.flatnonzero(~is_low)) if is_low.any() else scene


def _drop_low_labels(other_labels: OtherLabels) -> OtherLabels:
    return tuple((label, score) for label, score in other_labels if not score < MIN_LABEL_SCORE)
