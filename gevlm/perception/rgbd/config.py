"""The options of `gevlm import rgbd`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import tyro
from pydantic import Field

from gevlm.config_validation import PositiveFiniteFloat, validate_fields
from gevlm.data.coordinate_frame import UpAxis
from gevlm.data.frames import CameraAxes
from gevlm.perception.rgbd.detectors import DEFAULT_DETECTOR
from gevlm.perception.rgbd.posed_frames import PoseDirection
from gevlm.store import GROUND_TRUTH_OBJECT_SET, validate_name

DEFAULT_ENCODER = "google/siglip2-base-patch16-224"
MAX_FRAMES = 2000


@dataclass(frozen=True, kw_only=True)
class RgbdConfig:
    """Detect the objects in posed RGB-D frames, and store them with their points."""

    recording: Annotated[Path, tyro.conf.Positional, tyro.conf.arg(metavar="DIR")]
    """A directory in the ScanNet, 7-Scenes, TUM RGB-D or nerfstudio layout, or a .sens file."""
    store: str
    """The store's directory or URL. It is created if it does not exist."""
    scene_id: str | None = None
    """By default, the recording's name."""
    set: str = GROUND_TRUTH_OBJECT_SET
    """The object set to add the scene to."""
    replace: bool = False
    """Proceed despite a conflict with stored data. Data that refers to a changed scene becomes stale."""
    detector: str = DEFAULT_DETECTOR
    """The Hugging Face Hub id or directory of a SAM, instance segmentation or object detection model."""
    encoder: str = DEFAULT_ENCODER
    """The Hub id or directory of the SigLIP model that labels and embeds the objects of a SAM detector."""
    vocabulary: str | None = None
    """The labels for a SAM detector's objects, instead of the built-in ones: a file, or a list such as mug,drill."""
    frames: Annotated[int, Field(ge=1, le=MAX_FRAMES)] = 60
    """The maximum number of frames to use, selected by coverage. Frames that are added later have their own limit."""
    depth_scale: PositiveFiniteFloat | None = None
    """Depth map units per meter. By default the recording's value, or else 1000 (millimeters)."""
    poses: PoseDirection = "camera-to-world"
    """The direction of the pose matrices."""
    camera_axes: CameraAxes | None = None
    """The camera's x, y and z: right, down, forward (opencv), or right, up, backward (opengl, also used by ARKit).
    By default, opengl for nerfstudio and opencv otherwise."""
    up: UpAxis | None = None
    """The world's axis that is nearest to up. By default, it is estimated from the frames."""
    checks: bool = True
    """Reject frames that align better under other pose or depth conventions."""
    workers: int | None = None
    """The number of Ray actors. By default, one per GPU, or one per core if there is no GPU."""

    def __post_init__(self) -> None:
        validate_fields(self)
        validate_name(self.set)
