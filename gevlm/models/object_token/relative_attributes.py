"""Each object's size, elevation, brightness and cornerness, relative to the objects with its label.

Two chairs differ far less than a chair and a cup, so an object token barely reflects their absolute attributes.
This module does not import torch.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from gevlm.data.scene import Scene

# The smallest difference that a speaker would mention, by attribute. The order and values are part of the model format.
ATTRIBUTE_MARGINS = {"size": 0.35, "height": 0.25, "elevation": 0.25, "brightness": 30.0, "cornerness": 0.6}
_MAX_MAGNITUDE = 2.0


def measure_attributes(scene: Scene) -> Float[np.ndarray, "objects attributes"]:
    """Return the attributes of `ATTRIBUTE_MARGINS`, in units of their margins. A missing color gives NaN."""
    room = scene.room_frame
    log_sizes = np.log(room.sizes.clip(min=0.02))
    values = {
        "size": np.sort(log_sizes)[:, 1:].sum(1),
        "height": log_sizes[:, 2],
        "elevation": room.centers[:, 2],
        "brightness": scene.colors.mean(1),
        "cornerness": -room.wall_gaps.max(1),
    }
    return np.stack([values[name] / margin for name, margin in ATTRIBUTE_MARGINS.items()], -1)


def compute_relative_attributes(scene: Scene, labels: Sequence[str]) -> Float[np.ndarray, "objects attributes"]:
    """Return each attribute's bounded difference from its mean over equal `labels`. A missing value gives 0."""
    values, has_same_label = measure_attributes(scene), np.array(labels)[:, None] == np.array(labels)
    means = has_same_label @ np.nan_to_num(values) / (has_same_label @ np.isfinite(values).astype(float)).clip(min=1)
    return np.nan_to_num(_MAX_MAGNITUDE * np.tanh(values - means)).astype(np.float32)
