"""An unoptimized implementation of the paper's frame retrieval and marking, as a test oracle and a speed baseline."""

import io

import numpy as np
from jaxtyping import Float
from PIL import ImageDraw, ImageFont

from gevlm.data.example import Example
from gevlm.geometry.cameras import make_camera_pose
from gevlm.geometry.projection import find_visible_points, transform_to_camera
from gevlm.readers.scannet.mesh import read_instances, read_mesh
from gevlm.readers.scannet.metadata import Scan
from gevlm.readers.scannet.sens import SensFrames

SUBSAMPLED_POINT_COUNT = 1000


def compute_brute_force_pose_distances(
    points: Float[np.ndarray, "points 3"], poses: Float[np.ndarray, "poses 3 4"], query_pose: Float[np.ndarray, "3 4"]
) -> Float[np.ndarray, " poses"]:
    """Return the mean distance between `points` in the query camera's coordinates and in those of each pose."""
    query_points = transform_to_camera(points, query_pose)
    return np.array([np.linalg.norm(transform_to_camera(points, pose) - query_points, axis=0).mean() for pose in poses])


class ReferenceFrameRenderer:
    """With `subsample_points`, poses are compared on about `SUBSAMPLED_POINT_COUNT` vertices instead of all."""

    def __init__(self, scan: Scan, subsample_points: bool) -> None:
        self._mesh, _ = read_mesh(scan)
        self._instances, self._frames = read_instances(scan, self._mesh), SensFrames(scan.get_file_path(".sens"))
        self._poses = np.linalg.inv(scan.alignment @ self._frames.poses)[:, :3].astype(float)
        points = self._mesh.vertices
        self._retrieval_points = points[:: len(points) // SUBSAMPLED_POINT_COUNT].copy() if subsample_points else points

    def render_jpeg(self, example: Example) -> bytes:
        """Retrieve the frame nearest to `example.camera_pose`, and draw the tags of its visible objects."""
        frames, camera_pose = self._frames, example.camera_pose
        assert camera_pose.position is not None and camera_pose.rotation is not None
        query_pose = make_camera_pose(camera_pose.position, camera_pose.rotation)
        frame_index = int(compute_brute_force_pose_distances(self._retrieval_points, self._poses, query_pose).argmin())
        image, depth = frames.read_color(frame_index), frames.read_depth(frame_index)
        assert depth is not None
        drawing, font, buffer = ImageDraw.Draw(image), ImageFont.load_default(22), io.BytesIO()
        for instance in self._instances:
            points = transform_to_camera(self._mesh.vertices[instance.vertex_indices], self._poses[frame_index])
            visible_points = points[:, find_visible_points(points, depth, frames.depth_camera)]
            columns, rows, in_image = frames.color_camera.project_points(visible_points)
            if in_image.any():
                centroid = (columns[in_image].mean(), rows[in_image].mean())
                drawing.text(centroid, f"OBJ{instance.object_id:03d}", "red", font, "mm")
        image.save(buffer, "JPEG")
        return buffer.getvalue()
