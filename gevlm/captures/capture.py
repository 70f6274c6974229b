"""A lazy handle to one scene's frames and points."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from jaxtyping import Float

from gevlm.captures.object_points import ObjectPoints, assign_cloud_points, read_scan_points, sample_box_points
from gevlm.data.frames import FrameSequence
from gevlm.data.point_cloud import PointCloud
from gevlm.data.scene import Scene
from gevlm.io.filesystem import Directory
from gevlm.readers.scannet.mesh import has_mesh
from gevlm.readers.scannet.metadata import Scan
from gevlm.readers.scannet.recordings import open_recording
from gevlm.synthetic.rendering import RenderedFrames


@dataclass(frozen=True)
class Capture:
    """The locations of a scene's frames and points. Files are read on demand."""

    scene: Scene
    scan: Scan | None = None
    recording: Path | None = None  # a `.sens` file, or a directory of exported frames
    camera_stations: Float[np.ndarray, "stations 4"] | None = None  # from which a generated room's frames are rendered
    point_cloud_file: tuple[Directory, str] | None = None  # the store directory and file name of an imported cloud

    @property
    def has_frames(self) -> bool:
        return self.recording is not None or self.camera_stations is not None

    @property
    def has_points(self) -> bool:
        """Whether the scene has surface points. Points sampled from boxes count only for a generated room."""
        has_scan_mesh = self.scan is not None and has_mesh(self.scan)
        return has_scan_mesh or self.camera_stations is not None or self.point_cloud_file is not None

    @property
    def alignment(self) -> Float[np.ndarray, "4 4"]:
        """The transform from the world frame of the frames' poses to the scene frame."""
        return self.scan.alignment if self.scan else np.eye(4)

    def open_frames(self) -> FrameSequence | None:
        if self.recording is not None:
            return open_recording(self.recording, self.scan)
        return None if self.camera_stations is None else RenderedFrames(self.scene, self.camera_stations)

    def load_object_points(self, objects: Scene | None = None) -> ObjectPoints:
        """Load the points of `objects`, which are boxes in the same frame as `scene`, and default to `scene`."""
        objects = objects or self.scene
        if self.point_cloud_file:
            point_cloud = PointCloud.read(*self.point_cloud_file)
            return assign_cloud_points(objects, point_cloud, use_stored_indices=objects.digest() == self.scene.digest())
        return read_scan_points(objects, self.scan) if self.scan and has_mesh(self.scan) else sample_box_points(objects)
