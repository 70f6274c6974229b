"""The orientation and position of a camera or a speaker."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from gevlm.geometry.cameras import compute_heading


@dataclass(frozen=True, slots=True, kw_only=True)
class Pose:
    """A pose of which either part may be unknown."""

    rotation: Float[np.ndarray, "3 3"] | None = None  # camera from world; rows are right, down and forward
    position: Float[np.ndarray, " axes"] | None = None

    @property
    def heading(self) -> float | None:
        """The horizontal viewing direction, in radians from +x towards +y."""
        return None if self.rotation is None else compute_heading(self.rotation)


UNKNOWN_POSE = Pose()
